"""Real models' peaks, beside what torch's own tools say of them."""

import json
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "programs/profiled_training.py"
EAGER = ["resnet50", "llama", "fsdp2"]

pytestmark = pytest.mark.gpu


def peak_of(python, name, **variables):
    found = json.loads(python.run(PROGRAM, name, **variables).stdout.splitlines()[-1])
    print(found.pop("text"), json.dumps(found), sep="\n")
    assert found["total"] == found["torchs_peak"]
    assert found["unnamed"] < found["total"] / 100
    return found


@pytest.mark.parametrize("name", EAGER)
def test_exact_lines_equal_those_of_the_memory_history(python, name):
    # The history has only requested sizes, from which an expandable segment's blocks follow.
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    found = peak_of(python, name, MEMWATCH_PROFILE="exact", **expandable)
    assert len(found["lines"]) > 2
    assert found["lines"] == found["historys_lines"]


@pytest.mark.parametrize("name", EAGER)
def test_sampled_lines_and_kinds_are_close_to_torchs(python, name):
    found = peak_of(python, name, MEMWATCH=1)
    large = {line: n for line, n in found["historys_lines"].items() if n > found["total"] / 50}
    assert large
    assert {line: found["lines"].get(line) for line in large} == pytest.approx(large, rel=0.1)
    if name != "fsdp2":
        theirs = found["trackers_kinds"]
        ours = {kind: found["kinds"].get(kind, 0) for kind in theirs}
        assert ours == pytest.approx(theirs, abs=found["total"] / 20)


def test_a_compiled_models_peak_adds_up_and_has_both_passes(python):
    assert {"forward", "backward"} <= set(peak_of(python, "compiled", MEMWATCH=1)["phases"])
