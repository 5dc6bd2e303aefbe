import re

import pytest

from memwatch._settings import _VARIABLES


def doctor(python, status, **variables):
    output = python.run("-m", "memwatch", "doctor", status=status, **variables).stdout
    rows = re.findall(r"^(ok|note|problem) +(\S+) +(.*?) *$", output, re.MULTILINE)
    return {subject: (level, text) for level, subject, text in rows}, output


@pytest.mark.stand_in
def test_a_healthy_machine_passes_every_check_and_is_left_unchanged(python, records):
    findings, output = doctor(python, 0, MEMWATCH=1, MEMWATCH_JOB="[bold]run :smile:")
    subjects = ["torch", "compiler", "headers", "shim", "driver", "hook", "NVML", "records"]
    assert {subject: level for subject, (level, _) in findings.items()} == dict.fromkeys(
        subjects, "ok"
    )
    assert re.search(r"MEMWATCH_DEVICES +cuda", output)
    assert set(re.findall(r"^MEMWATCH\w*", output, re.MULTILINE)) == set(_VARIABLES)
    assert "[bold]run :smile:" in output
    assert not records.exists()


def test_each_problem_comes_with_its_cure(python, tmp_path):
    (tmp_path / "file").touch()
    findings, output = doctor(
        python,
        1,
        CXX="no-such-compiler",
        MEMWATCH_CACHE_DIR=tmp_path / "file" / "cache",
        MEMWATCH_DIR=tmp_path / "file" / "records",
        MEMWATCH_JOBS="x",
    )
    cures = {
        "compiler": "Correct or unset it",
        "shim": "Set MEMWATCH_CACHE_DIR",
        "records": "Set MEMWATCH_DIR",
        "settings": "did you mean MEMWATCH_JOB?",
    }
    for subject, cure in cures.items():
        assert findings[subject][0] == "problem"
        assert cure in findings[subject][1]
    assert "4 problems found." in output


def test_no_compiler_is_no_problem_once_the_shim_is_built(python):
    findings, _ = doctor(python, 0, CXX="no-such-compiler")
    assert (findings["compiler"][0], findings["shim"][0]) == ("note", "ok")


def test_a_torch_that_does_not_import_is_reported(python, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    findings, _ = doctor(python, 1)
    assert "libcudnn.so.9 is missing" in findings["torch"][1]
    assert findings["records"][0] == "ok"
