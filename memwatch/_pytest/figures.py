"""Turns what the shim has tracked in a test into what a baseline holds."""

import gc
import linecache
import os
import platform
from collections import Counter
from collections.abc import Iterable
from functools import cache

import torch

from memwatch._pytest.baseline import Environment, Peak, Peaks, largest
from memwatch._runtime import counting, devices
from memwatch._shim.library import CPU, Block
from memwatch._text import plural, printable

_MAX_CODE_LENGTH = 60


@cache
def cpu_model() -> str:
    """As it is before any test changes it. Some CPU kernels take a buffer for each thread."""
    return f"{platform.machine()}, {plural(torch.get_num_threads(), 'thread')}"


def environment_of(numbers: Iterable[int]) -> Environment:
    def model(number: int) -> str | None:
        if number == CPU:
            return cpu_model()
        return torch.cuda.get_device_name(number) if torch.cuda._initialized else None

    return Environment(str(torch.__version__), {devices.name_of(n): model(n) for n in numbers})


def read_peaks(numbers: list[int]) -> tuple[Peaks, dict[str, str]]:
    """Also gives each line's name with its present number. Call it before tracking stops."""
    shim, peaks, places = counting.library(), {}, {}

    def by_line(blocks: list[Block], peak_bytes: int) -> dict[str, int] | None:
        by_site, lines = Counter[int](), Counter[str]()
        for block in blocks:
            by_site[block.site] += block.size_bytes
        for site, size_bytes in reversed(by_site.most_common()):  # the largest names the place
            name, places[name] = _names_of(site)
            lines[name] += size_bytes
        return largest(lines, peak_bytes)

    if any(map(shim.tracked_blocks, numbers)):
        gc.collect()  # garbage is not kept
    for number in numbers:
        if (peak_bytes := shim.tracked_peak(number)) > 0:
            kept = by_line(shim.tracked_blocks(number), peak_bytes)
            lines = by_line(shim.tracked_blocks_at_peak(number), peak_bytes)
            peaks[devices.name_of(number)] = Peak(peak_bytes, lines, kept)
    return peaks, places


def _names_of(site: int) -> tuple[str, str]:
    """Without its line number, and with it."""
    phase, line, function, file = counting.library().place_of(site)
    if not file:
        name = "a backward pass" if phase == "backward" else function or "no Python code"
        return name, name
    code = " ".join(linecache.getline(file, line).split())[:_MAX_CODE_LENGTH]
    start = "the backward of " * (phase == "backward") + os.path.basename(file)
    end = f" in {function.rpartition('.')[2]}" + f": {code}" * bool(code)
    return printable(start + end), printable(f"{start}:{line}{end}")
