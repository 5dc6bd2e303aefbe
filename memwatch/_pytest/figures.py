"""Turns what the shim has tracked in a test into what a baseline holds."""

import gc
import linecache
import os
import platform
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial

import torch

from memwatch._backends.backend import Space
from memwatch._backends.spaces import find_space
from memwatch._pytest.baseline import Environment, Peak, Peaks, largest
from memwatch._pytest.caches import Allocation
from memwatch._record import profile
from memwatch._runtime import counting
from memwatch._shim.library import Block
from memwatch._text import plural, printable

_MAX_CODE_LENGTH = 60


@cache
def host_model() -> str:
    """As it is before any test changes it. Some CPU kernels take a buffer for each thread."""
    return f"{platform.machine()}, {plural(torch.get_num_threads(), 'thread')}"


def environment_of(spaces: Iterable[Space]) -> Environment:
    def model(space: Space) -> str | None:
        if space.backend.is_on_host:
            return host_model()
        module = torch.get_device_module(space.backend.name)
        return module.get_device_name(space.number) if space.backend.is_initialised() else None

    return Environment(str(torch.__version__), {space.name: model(space) for space in spaces})


def read_peaks(spaces: list[Space]) -> tuple[Peaks, dict[str, str]]:
    """Also gives each line's name with its present number. Call it before tracking stops."""
    shim, peaks, places = counting.library(), {}, {}

    def by_line(blocks: list[Block]) -> Counter[str]:
        by_site, lines = Counter[int](), Counter[str]()
        for block in blocks:
            by_site[block.site] += block.size_bytes
        for site, size_bytes in reversed(by_site.most_common()):  # the largest names the place
            name, places[name] = _names_of(site)
            lines[name] += size_bytes
        return lines

    if any(shim.tracked_blocks(space.number) for space in spaces):
        gc.collect()  # garbage is not kept
    for number, device, _ in spaces:
        if (peak_bytes := shim.tracked_peak(number)) > 0:
            # A cache that is small beside this test's peak may be large beside another test's.
            kept = largest(by_line(shim.tracked_blocks(number)))
            lines = largest(by_line(shim.tracked_blocks_at_peak(number)), peak_bytes)
            peaks[device] = Peak(peak_bytes, lines, kept)
    return peaks, places


def read_allocations(device: str, test_function: str) -> list[Allocation]:
    """Call it before tracking stops."""
    shim, number = counting.library(), find_space(device).number
    kept = {block.serial: block for block in shim.tracked_blocks(number)}
    at_peak = {b.serial: b for b in shim.tracked_blocks_at_peak(number)}
    live_sites = profile.decode(shim.read_profile(number, False))[0].numbered if kept else {}

    def is_the_test(function: str) -> bool:
        return function.rpartition(".")[2] == test_function

    @cache
    def describe(site: int) -> Allocation:
        _, _, function, file = shim.place_of(site)
        callers = set()
        for frame in reversed(live_sites[site].stack if site in live_sites else ()):
            if is_the_test(frame.function):
                break
            callers.add((frame.file, frame.function))
        return Allocation(
            line=_names_of(site)[0],
            function=(file, function),
            size_bytes=0,
            serial=0,
            is_at_peak=False,
            is_in_test_function=is_the_test(function),
            callers=frozenset(callers),
        )

    def is_alive(address: int, origin: int) -> bool:
        return bool(shim.origin_of_block(number, address) == origin)

    allocations = []
    for serial, block in sorted((at_peak | kept).items()):
        allocation = describe(block.site)._replace(
            size_bytes=block.size_bytes, serial=serial, is_at_peak=serial in at_peak
        )
        if serial in kept:
            origin = shim.origin_of_block(number, block.address)
            allocation = allocation._replace(is_alive=partial(is_alive, block.address, origin))
        allocations.append(allocation)
    return allocations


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
