"""Every row of the cures' table is given to a job that runs out of memory, and makes it fit."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from memwatch._postmortem.rules.cures import CURES
from memwatch._postmortem.rules.verdict import judge
from memwatch._sizes import parse_size
from tests.conftest import GPU, STAND_IN
from tests.postmortem.test_reports import reports_in, said
from tests.programs.cured_jobs import JOBS
from tests.support import warnings_in

pytestmark = pytest.mark.preload("torch._dynamo")

ROWS = {cure.name: cure for cure in CURES}
UNTESTED = {
    "shard": "FSDP needs a GPU for each rank",
    "tensorflow_growth": "TensorFlow is no test dependency",
}
VARIABLES = {
    "PYTHONPATH": Path(__file__).parents[2],
    "DISABLE_ADDMM_CUDA_LT": 1,  # the stand-in has no cuBLASLt
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",  # or workspaces take a sixth of a job's memory
    "OMP_NUM_THREADS": 1,
}


def each_job_and_backend():
    for name, job in JOBS.items():
        marks = [pytest.mark.preload(*job.preload)]
        if job.whole_gpu and job.backend == "gpu":
            marks.append(pytest.mark.whole_gpu)
        for backend in (STAND_IN, GPU):
            if job.backend in ("", backend.id):
                yield pytest.param(name, id=f"{name}-{backend.id}", marks=[*backend.marks, *marks])


def levels_of(python, *arguments, status, **variables):
    """The job's output, and what it had allocated at each of its marks."""
    job = python.start("-m", "tests.programs.cured_jobs", *arguments, **VARIABLES | variables)
    done = python.finish(job, status)
    return done, json.loads(done.stdout.splitlines()[-1])


def promise_of(cure, next_step):
    """The figure at the end of the row's sentence, if it has one."""
    words = re.escape(ROWS[cure].text[1:])
    sentence = re.sub(r"\\\{\w+\\\}", ".*?", words) + r"(?: \(frees (.*?)\))?\.(?: |$)"
    figure = re.search(sentence, next_step)[1]
    return figure and parse_size(figure)


@pytest.mark.parametrize("name", [*each_job_and_backend()])
def test_a_job_gets_its_cures_and_each_makes_it_fit(python, records, name):
    job = JOBS[name]
    done, levels = levels_of(python, name, status=1, MEMWATCH=1)
    print(*said(done), sep="\n")
    assert said(done), done.stderr
    assert warnings_in(done.stderr) == []
    report = reports_in(records)[-1]
    verdict = judge(report.findings)  # as they were saved
    assert verdict[:3] == (report.verdict, report.reason, report.next_step)
    assert set(job.cures) <= set(verdict.cures)
    assert job.says in f"{report.reason} {report.next_step}"

    for cure in job.cures:
        _, cured_levels = levels_of(python, name, cure, status=0, **(job.cured_variables or {}))
        promised_bytes = promise_of(cure, report.next_step)
        assert bool(promised_bytes) == bool(ROWS[cure].frees)
        if promised_bytes:
            freed_bytes = levels[-1] - cured_levels[len(levels) - 1]
            print(f"{cure}: promised {promised_bytes:,} and freed {freed_bytes:,}")
            assert promised_bytes == pytest.approx(freed_bytes, rel=0.1)


@pytest.mark.stand_in
def test_a_library_outside_site_packages_gets_its_own_cure(python, records, tmp_path):
    """As a checkout is, or one from `pip install --target`. The general cure would free nothing."""
    (tmp_path / "IPython").symlink_to(Path(find_spec("IPython").origin).parent)
    path = f"{tmp_path}:{VARIABLES['PYTHONPATH']}"
    levels_of(python, "error_in_a_notebook", status=1, MEMWATCH=1, PYTHONPATH=path)
    assert "InteractiveTB.tb" in reports_in(records)[-1].next_step


def test_every_row_has_a_job_or_else_is_listed_and_promises_no_figure():
    tested = {cure for job in JOBS.values() for cure in job.cures}
    assert len(ROWS) == len(CURES)
    assert set(ROWS) - tested == set(UNTESTED)
    assert [name for name in UNTESTED if ROWS[name].frees] == []
