"""Checks of profiles, for the tests of sites and the back ends' contract."""

import inspect
import os
import time

import pytest
import torch

import memwatch
from tests.support import MiB


def here(offset=0):
    caller = inspect.currentframe().f_back
    return f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno + offset}"


def check_sums(device):
    snapshot = memwatch.snapshot(device)
    for at, total in (("now", snapshot.allocated_bytes), ("peak", snapshot.peak_allocated_bytes)):
        profile = memwatch.profile(device, at=at)
        assert profile.total_bytes == sum(site.size_bytes for site in profile.sites) == total
        assert min((site.size_bytes for site in profile.sites), default=1) > 0


def lines_now_and_at_the_peak(device):
    kept, first = [torch.empty(MiB, device=device) for _ in range(5)], here()
    spike, second = torch.empty(8 * MiB, device=device), here()
    began = time.time()
    del spike, kept[:2]
    later, third = torch.empty(MiB // 2, device=device), here()
    peak = memwatch.profile(device, at="peak")
    assert list(peak.by("line").items()) == [(second, 32 * MiB), (first, 20 * MiB)]
    assert (peak.line, peak.step, peak.unix_seconds) == (second, None, pytest.approx(began, abs=5))
    now = memwatch.profile(device)
    assert [site[:3] for site in now.sites] == [(12 * MiB, 3, first), (later.nbytes, 1, third)]
    assert now.sites[1].stack[-1].function == "lines_now_and_at_the_peak"
    assert (now - peak).by("line") == {third: 2 * MiB, first: -8 * MiB, second: -32 * MiB}
    memwatch.reset_peaks()
    assert memwatch.profile(device, at="peak").sites == now.sites
    check_sums(device)
