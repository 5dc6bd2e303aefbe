"""--memwatch-save and --memwatch-compare, each run in a process of its own."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import LONG, MiB

SAMPLE = Path(__file__).with_name("version-1.json")
SUITE = """
    def test_grows():
        steady = torch.empty(10 << 20, dtype=torch.uint8, device=DEVICE)
        hidden = torch.empty(HIDDEN << 20, dtype=torch.uint8, device=DEVICE)

    def test_shrinks():
        block(30 - HIDDEN)

    @pytest.mark.xdist_group("one")
    @limit("1 GiB", device="cpu")
    def test_steady():
        block(4)

    class TestCase(unittest.TestCase):
        def test_grows(self):
            block(HIDDEN)

    @pytest.mark.parametrize("name", ["a::b", "@[é]", NAME])
    def test_named(name):
        pass

    def test_broken():
        block(HIDDEN)
        assert HIDDEN == 1
"""
BEFORE = f"\n    HIDDEN, NAME = 1, 'old'{SUITE}"
AFTER = f"\n\n\n    HIDDEN, NAME = 22, 'new'{SUITE}"


def saved(path="memory.json"):
    return json.loads(Path(path).read_text())["tests"]


def test_growth_fails_with_its_line_and_other_changes_are_listed(run, device):
    run(BEFORE, "--memwatch-save", "memory.json", device=device).assert_outcomes(passed=8)
    assert saved()["test_it.py::test_grows"][device]["peak_bytes"] == 11 * MiB
    options = ["-n2", "--dist=loadgroup"] if device == "cpu" else []
    both = "--memwatch-compare", "memory.json", "--memwatch-save", "memory.json"
    result = run(AFTER, *both, *options, device=device)
    assert result.failed == {"test_grows", "TestCase::test_grows", "test_broken"}
    for lines in (
        [
            f"--memwatch-compare: the peak on {device} grew from 11.00 MiB to 32.00 MiB, * 5%. *",
            "  +21.00 MiB  test_it.py:13 in test_grows: hidden = torch.empty(*  (was 1.00 MiB)",
            "If that is intended, *",
        ],
        [
            "Compared 6 tests of the baseline's 8, with a tolerance of 5%.",
            f"Grew: test_it.py::TestCase::test_grows on {device}, from 1.00 MiB to 22.00 MiB",
            f"Grew: test_it.py::test_grows on {device}, from 11.00 MiB to 32.00 MiB",
            f"Improved: test_it.py::test_shrinks on {device}, from 29.00 MiB to 8.00 MiB",
            "New: test_it.py::test_named?new?",
            "Removed: test_it.py::test_named?old?",
            "Saved 7 tests to *memory.json.",
            "Kept the figures of 1 unmeasured test.",
            "Dropped: test_it.py::test_named?old?",
        ],
    ):
        result.stdout.fnmatch_lines(lines, consecutive=True)
    peaks = {test: each[device]["peak_bytes"] // MiB for test, each in saved().items() if each}
    assert (peaks["test_it.py::test_grows"], peaks["test_it.py::test_broken"]) == (32, 1)


def test_a_subset_removes_nothing_and_saves_the_same_file(run, pytester):
    # Once this exists, pytest takes it for a path of tests, and moves its rootdir up.
    path = pytester.path.with_name(f"{pytester.path.name}.json")
    pytester.makepyfile(test_other="def test_other(): pass")
    run(BEFORE, "--memwatch-save", path)
    whole = path.read_text()
    subset = "test_it.py::test_grows", "test_it.py::test_named", "-k", "not old"
    result = run(f"\n\n{BEFORE}", "--memwatch-compare", path, "--memwatch-save", path, *subset)
    result.assert_outcomes(passed=3, deselected=1)
    result.stdout.fnmatch_lines(["Compared 3 tests of *9,*", "Saved 3 tests*"], consecutive=True)
    assert path.read_text() == whole


def test_a_baseline_from_elsewhere_says_so_and_is_replaced_only_whole(run):
    shutil.copy(SAMPLE, "memory.json")
    code = "def test_a(): block(20)\ndef test_b(): pytest.skip()"
    result = run(code, "--memwatch-compare=memory.json", "--memwatch-save=memory.json", "-ktest_a")
    caveat = "The baseline is from torch 2.14.1 on *cuda:0 (NVIDIA H100), but this is torch * cpu *"
    refusal = "Nothing was saved. * left out 1 test of it. *"
    result.stdout.fnmatch_lines(["*grew from 11.44 MiB*", caveat, "Compared*", caveat, refusal])
    assert Path("memory.json").read_text() == SAMPLE.read_text()
    assert run(code, "--memwatch-save=memory.json").ret == 0
    assert list(saved()) == ["test_it.py::test_a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memwatch-compare=none.json"], "*none.json: No such file*--memwatch-save writes one."),
        (["--memwatch-save=test_it.py"], "*test_it.py: line 1 is not JSON*"),
        (["--memwatch-compare="], "*need a file's name."),
        (["--memwatch-save=new.json", "--memwatch-tolerance=0.05"], "*such as 5%*not '0.05'."),
    ],
)
def test_a_bad_option_stops_the_run_before_any_test(run, options, message):
    result = run("def test_it(): pass", *options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


@pytest.mark.parametrize(("choice", "outcome"), [("error", "errors"), ("skip", "passed")])
def test_a_comparison_with_no_shim_says_so(run, monkeypatch, tmp_path, choice, outcome):
    monkeypatch.setenv("MEMWATCH_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    options = f"--memwatch-compare={SAMPLE}", "-o", f"memwatch_unmeasurable={choice}"
    result = run("def test_a(): pass", *options)
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines(["*. No C++ compiler*"])
    result.stdout.fnmatch_lines(["No test was measured."])


def test_mapped_weights_are_said_to_be_uncounted(run):
    result = run(
        """
        import safetensors.torch

        @pytest.fixture(autouse=True)
        def files():
            torch.save(block(3), "weights.pt")
            safetensors.torch.save_file({"weight": block(2)}, "weights.safetensors")
            yield
            assert torch.from_file is torch._C._VariableFunctions.from_file

        pytestmark = limit("1 KiB")
        def test_load(): torch.load("weights.pt", mmap=True), torch.load("weights.pt", mmap=True)
        def test_safetensors(): safetensors.torch.load_file("weights.safetensors")
        def test_from_file(): torch.from_file(filename="weights.pt", size=1 << 18)
        def test_none(): pass
        """
    )
    result.assert_outcomes(passed=4)
    lines = [
        "*memwatch: mapped files, which are not counted*",
        "   3.00 MiB  cpu     test_it.py::test_load",
        "   2.00 MiB  cpu     test_it.py::test_safetensors",
        "   1.00 MiB  cpu     test_it.py::test_from_file",
        "No limit or baseline covers what 3 tests mapped. *",
    ]
    result.stdout.fnmatch_lines(lines, consecutive=True)


@pytest.mark.parametrize("count", [5, pytest.param(200, marks=LONG)])
def test_an_unchanged_suite_in_random_order_never_fails(python, tmp_path, device, count):
    programs = Path(__file__).parents[1] / "programs"
    shutil.copy(programs / "unchanged_suite.py", tmp_path / "test_suite.py")
    output = python.run(programs / "shuffled_comparisons.py", count, DEVICE=device).stdout
    assert output.count("Compared 9 tests of the baseline's 9") == count
    assert "Filled a cache" in output
