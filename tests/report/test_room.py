"""The report's estimate of how much larger a batch could be."""

import json

import pytest

from memwatch._host.nvml import Nvml
from memwatch._report.summary import summary_lines
from memwatch._report.survey import survey
from tests.programs import language_model, real_models
from tests.report.test_history import processes
from tests.support import MiB, eventually

pytestmark = pytest.mark.preload("torch._dynamo")

JOB = """
import sys, torch
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
layers = (e for _ in range(8) for e in (torch.nn.Linear(1024, 1024, bias=False), torch.nn.Tanh()))
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(int(sys.argv[2])):
    model(torch.randn(int(sys.argv[1]), 1024, device="cuda")).mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""


def estimate(python):
    (process,) = processes(python)
    return process["devices"][0]["batch_estimate"]


def test_the_suggested_batch_fits_though_the_peak_was_in_the_optimizer(python, cuda):
    python.run("-c", JOB, 256, 3, MEMWATCH=1)
    found = estimate(python)
    assert found["batch_bytes"] == pytest.approx(11 * MiB, rel=0.2)
    assert found["ceiling_bytes"] == pytest.approx(1024 * MiB, abs=MiB)
    assert "Estimates: " in python.run("-m", "memwatch", "report").stdout
    batch = int(256 * found["batch_factor"])
    python.run("-c", JOB, batch, 3)
    assert "OutOfMemoryError" in python.run("-c", JOB, int(batch / 0.7), 3, status=1).stderr


@pytest.mark.stand_in
def test_it_ends_the_summary_of_a_run(python, records):
    python.run("-c", JOB, 256, 3, MEMWATCH=1)
    summary = [*summary_lines(survey([records], Nvml()))]
    assert summary[-3].startswith("Estimates: ")
    assert "The batch could be about" in summary[-2]
    assert "`memwatch plan -- COMMAND`" in summary[-1]


WIDE_INPUTS = """
import sys, torch
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
model = torch.nn.Sequential(torch.nn.Linear(4096, 256), torch.nn.Tanh()).cuda()
optimizers = [torch.optim.Adam([each]) for each in model.parameters()]
def rows(count=int(sys.argv[1])):
    return torch.empty(count, 4096, device="cuda")
{}
for _ in range(4):
    model({}).mean().backward()
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("setup", "inputs"),
    [("", "rows()"), ("fixed = rows()", "fixed"), ("data = rows(25_000)", "rows()")],
    ids=["made in each step", "made once", "beside a data set"],
)
def test_it_fits_with_two_optimizers_and_inputs_that_outweigh_the_rest(python, setup, inputs):
    job, plain = WIDE_INPUTS.format(setup, inputs), {"DISABLE_ADDMM_CUDA_LT": 1}
    python.run("-c", job, 4096, MEMWATCH=1, **plain)
    batch = int(4096 * estimate(python)["batch_factor"])
    python.run("-c", job, batch, **plain)
    assert "OutOfMemoryError" in python.run("-c", job, int(batch / 0.7), status=1, **plain).stderr


@pytest.mark.stand_in
@pytest.mark.parametrize("lengths", ["fixed", "varied"])
def test_it_fits_though_logits_leave_wide_gaps(python, records, lengths):
    job = language_model.__file__
    watched = python.start(job, 16, lengths, MEMWATCH=1)
    eventually(lambda: any(records.glob("*.context")))
    python.finish(watched)
    batch = int(16 * estimate(python)["batch_factor"])
    python.run(job, batch, lengths)
    assert "OutOfMemory" in python.run(job, int(batch / 0.7), lengths, status=1).stderr


@pytest.mark.stand_in
def test_a_job_that_has_run_out_gets_none_though_it_leaked_too_fast_for_a_trend(python):
    leaking = f"kept = []{JOB}    kept.append(torch.empty(1 << 25, device='cuda'))"
    python.run("-c", leaking, 256, 20, MEMWATCH=1, status=1)
    assert estimate(python) is None


@pytest.mark.stand_in
def test_a_job_with_no_steps_gets_none(python):
    python.run("-c", JOB + "model(torch.randn(256, 1024, device='cuda'))", 256, 0, MEMWATCH=1)
    assert estimate(python) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", real_models.MODELS)
def test_on_a_real_model_it_fits_and_is_at_least_60_percent_of_the_largest(python, name):
    small = real_models.MODELS[name][0]
    python.run(real_models.__file__, name, small, MEMWATCH=1)
    found = estimate(python)
    batch = int(small * found["batch_factor"])
    tried = sorted({batch * tenths // 10 for tenths in range(9, 17)} | {int(batch / 0.6) + 1})
    fitted = json.loads(python.run(real_models.__file__, name, *tried).stdout.splitlines()[-1])
    print(f"{name}: {found}; suggested {batch}; of {tried}, {fitted} fitted")
    assert max(fitted) >= batch  # near the limit, fragments can fail one size and not a larger one
    assert tried[-1] not in fitted
