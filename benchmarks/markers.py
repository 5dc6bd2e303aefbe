"""What both markers add to a small training test, on the GPU if there is one.

Marked and plain tests alternate in one pytest run. A test's time is that of its set-up, call and
tear-down, less the time of garbage collection, which is given apart.
"""

import gc
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest
from comparison import duration, median_with_interval

TESTS = """
import pytest, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
marks = [pytest.mark.memwatch_limit("1 GiB"), pytest.mark.memwatch_no_leaks]

@pytest.mark.parametrize("kind", ["plain", pytest.param("marked", marks=marks)])
@pytest.mark.parametrize("repeat", range({repeats}))
def test_step(repeat, kind):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4))).to(device)
    model(torch.ones(8, 64, device=device)).sum().backward()
"""


class Timer:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._collecting = 0.0
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        self._collecting += time.perf_counter() * (1 if phase == "stop" else -1)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> object:
        if item.callspec.params["kind"] == "plain":
            gc.collect()  # so that both find the CPU's caches as cold
        self._collecting, started = 0.0, time.perf_counter()
        result = yield
        kind = str(item.callspec.params["kind"])
        self.seconds[kind].append(time.perf_counter() - started - self._collecting)
        self.seconds[f"{kind} collecting"].append(self._collecting)
        return result


if __name__ == "__main__":
    timer = Timer()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test_step.py")
        path.write_text(TESTS.format(repeats=sys.argv[1] if sys.argv[1:] else 100))
        if pytest.main(["-qq", f"--rootdir={folder}", str(path)], plugins=[timer]):
            raise SystemExit("The tests failed, so there is nothing to measure.")
    plain, marked = timer.seconds["plain"], timer.seconds["marked"]
    added = median_with_interval([m - p for m, p in zip(marked, plain, strict=True)])
    ratio = median_with_interval([m / p for m, p in zip(marked, plain, strict=True)])
    print(f"plain: {duration(median(plain))}")
    print("the markers add {} ({} to {})".format(*map(duration, added)))
    print("which is {:.2f}x ({:.2f} to {:.2f})".format(*ratio))
    print(f"and garbage collection: {duration(median(timer.seconds['marked collecting']))}")
