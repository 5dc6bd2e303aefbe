"""Real runs of the Trainer and of Lightning, read back from their TensorBoard files."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import MiB, warnings_in

PROGRAM = Path(__file__).parents[1] / "programs/trainers.py"
FRAMEWORKS = ["transformers", "lightning.pytorch"]

pytestmark = pytest.mark.preload("lightning.pytorch", "transformers.trainer")


def scalars_in(folder, framework):
    """By tag, less the start that docs/training-logs.md gives for the framework's tags."""
    (path,) = folder.rglob("events.out.*")
    events = EventAccumulator(str(path)).Reload()
    start = "train/" if framework == "transformers" else ""
    return {
        tag.removeprefix(start): [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
        if tag.startswith(start)
    }


def assert_beside_the_loss(scalars, name, mib):
    steps = [step for step, _ in scalars["loss"]]
    assert [(step, size // MiB) for step, size in scalars[name]] == [*zip(steps, mib, strict=True)]


def test_lightnings_other_name_takes_the_callback_too(python, tmp_path):
    assert warnings_in(python.run(PROGRAM, "pytorch_lightning", "cpu").stderr) == []
    scalars = scalars_in(tmp_path / "logs", "pytorch_lightning")
    assert_beside_the_loss(scalars, "memwatch/peak_allocated_bytes", [8, 64, 16])
    assert not {"memwatch/headroom_bytes", "memwatch/worst_rank"} & scalars.keys()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_interval_has_its_own_peak_and_the_worst_ranks(python, tmp_path, framework):
    ranks = python.run_ranks(PROGRAM, framework, "cpu", TORCHELASTIC_RUN_ID="none")
    assert [warnings_in(rank.stderr) for rank in ranks] == [[], []]
    scalars = scalars_in(tmp_path / "logs", framework)
    assert_beside_the_loss(scalars, "memwatch/peak_allocated_bytes", [8, 64, 16])
    assert_beside_the_loss(scalars, "memwatch/worst_rank_peak_allocated_bytes", [108, 164, 116])
    assert [rank for _, rank in scalars["memwatch/worst_rank"]] == [1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_on_a_gpu_the_peaks_differ_as_the_steps_do(python, tmp_path, framework):
    assert warnings_in(python.run(PROGRAM, framework, "cuda:0").stderr) == []
    scalars = scalars_in(tmp_path / "logs", framework)
    _, (_, second), (_, third) = scalars["memwatch/peak_allocated_bytes"]
    assert round((second - third) / MiB) == 48
    assert len(scalars["memwatch/headroom_bytes"]) == 3


def test_the_trainers_history_has_the_figures_too(python):
    history = python.run(PROGRAM, "transformers", "cpu").stdout.partition("History:")[2].split()
    assert {"loss", "memwatch/peak_allocated_bytes", "memwatch/reserved_bytes"} <= {*history}


def test_with_no_shim_training_goes_on(python, tmp_path):
    variables = {"MEMWATCH_CACHE_DIR": tmp_path / "empty", "CXX": "no-such-compiler"}
    assert len(warnings_in(python.run(PROGRAM, "transformers", "cpu", **variables).stderr)) == 1
    assert "memwatch/peak_allocated_bytes" not in scalars_in(tmp_path / "logs", "transformers")
