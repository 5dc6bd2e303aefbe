"""The parts of the GPU in an OOM's report: tensors by kind, and what the limit withholds."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from memwatch._record.findings import Gpu
from memwatch._record.oom import encode, read_report
from memwatch._record.oom_parts import refined
from tests.support import MiB

STORED = Path(__file__).with_name("version-1-findings.oom")


def test_a_stored_report_gains_its_activations_and_its_limit(tmp_path):
    report = read_report(STORED)
    assert {name: size for name, size in report.parts.items() if size} == {
        "parameters": 41_984_000,
        "activations": 768 * MiB,
        "other tensors": 167_903_232,
        "cache": 1_925_120,
        "free": 54 * MiB,
        "beyond the limit": 3072 * MiB,
    }
    (again := tmp_path / "again.oom").write_bytes(encode(report))
    assert read_report(again) == report


@pytest.mark.parametrize(("library", "free_bytes"), [(None, 54 * MiB), ("cuBLAS", 3126 * MiB)])
def test_with_no_findings_the_limit_is_still_known(tmp_path, library, free_bytes):
    content = json.loads(STORED.read_text()) | {"findings": None, "failed_library": library}
    (path := tmp_path / "early.oom").write_text(json.dumps(content))
    report = read_report(path)
    assert (report.parts["free"], report.parts["other tensors"]) == (free_bytes, 973_209_600)
    assert sum(report.parts.values()) == report.capacity_bytes


def test_tensors_in_a_graphs_pool_are_not_counted_twice():
    parts = {"tensors": 50, "graph pools": 40, "free": 10}
    gpu = Gpu(100, 10, 50, parts, kinds={"parameters": 20, "activations": 45, "other": 25})
    assert refined(parts, gpu, None) == {
        "parameters": 20,
        "activations": 5,
        "other tensors": 25,
        "graph pools": 40,
        "free": 10,
    }
    assert refined(parts, replace(gpu, kinds={}), None) == parts  # with profiles off


@pytest.mark.stand_in
def test_a_new_report_has_them_on_stderr_and_in_its_file(python, records):
    code = """
        import torch
        torch.cuda.set_per_process_memory_fraction(1 / 16)
        model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(9)))
        model(torch.empty(15 << 20, device="cuda", requires_grad=True))
    """
    said = python.run_code(code, status=1, MEMWATCH=1).stderr
    assert "GPU: activations 180.00 MiB, other tensors 60.00 MiB, " in said
    (path,) = records.glob("*.oom")
    stored = json.loads(path.read_text())
    assert stored["parts"]["free"] == 16 * MiB
    assert stored["parts"]["beyond the limit"] > 3 << 30
    assert sum(stored["parts"].values()) == stored["capacity_bytes"]


@pytest.mark.stand_in
def test_outputs_that_have_outlived_their_steps_are_no_activations_as_in_a_profile(python):
    code = """
        import torch
        torch.cuda.set_per_process_memory_fraction(1 / 16)
        model, outputs = torch.nn.Tanh(), []
        inputs = torch.empty(15 << 20, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([inputs])
        while True:
            outputs.append(model(inputs))
            optimizer.step()
    """
    said = python.run_code(code, status=1, MEMWATCH=1).stderr
    assert "GPU: other tensors 240.00 MiB, " in said
