"""Real runs of the Trainer and of Lightning, read back from their TensorBoard files."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import MiB, warnings_in

PROGRAM = Path(__file__).parents[1] / "programs/trainers.py"
FRAMEWORKS = ["transformers", "lightning.pytorch"]
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def scalars_in(folder):
    (path,) = folder.rglob("events.out.*")
    events = EventAccumulator(str(path)).Reload()
    return {
        tag.rpartition("/")[2]: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def assert_beside_the_loss(scalars, name, mib):
    steps = [step for step, _ in scalars["loss"]]
    assert [(step, size // MiB) for step, size in scalars[name]] == [*zip(steps, mib, strict=True)]


def test_lightnings_other_name_takes_the_callback_too(python, tmp_path):
    assert warnings_in(python.run(PROGRAM, "pytorch_lightning", "cpu").stderr) == []
    scalars = scalars_in(tmp_path / "logs")
    assert_beside_the_loss(scalars, "peak_allocated_bytes", [8, 64, 16])
    assert not {"headroom_bytes", "worst_rank"} & scalars.keys()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_interval_has_its_own_peak_and_the_worst_ranks(python, tmp_path, framework):
    assert warnings_in(python.run(*TORCHRUN, PROGRAM, framework, "cpu").stderr) == []
    scalars = scalars_in(tmp_path / "logs")
    assert_beside_the_loss(scalars, "peak_allocated_bytes", [8, 64, 16])
    assert_beside_the_loss(scalars, "worst_rank_peak_allocated_bytes", [108, 164, 116])
    assert [rank for _, rank in scalars["worst_rank"]] == [1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_on_a_gpu_the_peaks_differ_as_the_steps_do(python, tmp_path, framework):
    assert warnings_in(python.run(PROGRAM, framework, "cuda:0").stderr) == []
    scalars = scalars_in(tmp_path / "logs")
    _, (_, second), (_, third) = scalars["peak_allocated_bytes"]
    assert round((second - third) / MiB) == 48
    assert len(scalars["headroom_bytes"]) == 3


def test_the_trainers_history_has_the_figures_too(python):
    history = python.run(PROGRAM, "transformers", "cpu").stdout.partition("History:")[2].split()
    assert {"loss", "memwatch/peak_allocated_bytes", "memwatch/reserved_bytes"} <= {*history}


def test_with_no_shim_training_goes_on(python, tmp_path):
    variables = {"MEMWATCH_CACHE_DIR": tmp_path / "empty", "CXX": "no-such-compiler"}
    assert len(warnings_in(python.run(PROGRAM, "transformers", "cpu", **variables).stderr)) == 1
    assert "peak_allocated_bytes" not in scalars_in(tmp_path / "logs")
