"""What the callbacks share."""

import pytest
import torch

from memwatch.integrations import _meter, _ranks
from memwatch.integrations._meter import Meter
from tests.support import MiB, block, capture


@pytest.mark.job
def test_an_interval_has_its_own_peak_and_headroom_and_moves_no_other_peak(each_gpu):
    meter = Meter(torch.device("cuda"))
    limit_bytes = torch.cuda.mem_get_info()[1] // 4
    torch.cuda.set_per_process_memory_fraction(0.25)
    _kept = block(20, each_gpu)
    for step, mib in enumerate((100, 0)):
        block(mib, each_gpu)
        assert meter.next_interval(step) == {
            "memwatch/peak_allocated_bytes": (20 + mib) * MiB,
            "memwatch/reserved_bytes": 120 * MiB,
            "memwatch/headroom_bytes": limit_bytes - (20 + mib) * MiB,
        }
    assert torch.cuda.max_memory_allocated() == 120 * MiB


@pytest.mark.job
def test_the_driver_is_asked_for_the_headroom_once_a_second(cuda, monkeypatch):
    meter, _kept = Meter(torch.device(cuda)), block(20, cuda)
    free_mib = iter([100, 30])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (next(free_mib) * MiB, 1000 * MiB))
    monkeypatch.setattr(_meter, "monotonic", iter([5.1, 5.9, 6.1]).__next__)
    headrooms = [meter.next_interval(step)["memwatch/headroom_bytes"] for step in range(3)]
    assert headrooms == [100 * MiB, 100 * MiB, 30 * MiB]


@pytest.mark.job
def test_it_never_waits_for_the_gpu_which_would_spoil_a_capture(cuda):
    meter, kept = Meter(torch.device(cuda)), block(20, cuda)
    graph, figures = capture(lambda: (kept.zero_(), meter.next_interval(1))[1])
    graph.replay()
    assert figures["memwatch/peak_allocated_bytes"] >= 20 * MiB


@pytest.fixture
def share(monkeypatch):
    """Gives rank 0's exchange, of three that have one store."""
    store, distributed = torch.distributed.HashStore(), torch.distributed
    monkeypatch.setattr(_ranks, "_store", lambda: store)
    monkeypatch.setattr(_ranks, "_numbers", iter([0] * 3))
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    exchanges = [_ranks.RankExchange() for _ in range(3)]

    def share(rank, step, peak=1, headroom=1):
        monkeypatch.setattr(distributed, "get_rank", lambda: rank)
        exchanges[rank].share(step, {"peak_allocated_bytes": peak, "headroom_bytes": headroom})
        return exchanges[0]

    return share


def test_the_worst_rank_has_the_least_headroom_and_is_known_once_all_have_shared(share):
    share(2, 5, peak=7, headroom=3)
    assert [*share(0, 5, peak=9, headroom=8).worst()] == []
    ((step, figures),) = share(1, 5, peak=8, headroom=4).worst()
    assert (step, [*figures.values()]) == (5, [2, 7, 3])
    assert _ranks._store().num_keys() == 0


def test_a_rank_with_no_callback_costs_one_wait_and_a_few_keys(share, monkeypatch):
    assert [*share(0, 0).worst(0.01)] == []
    monkeypatch.setattr(_ranks.time, "sleep", pytest.fail)
    assert [found for step in range(1, 50) for found in share(0, step).worst(99)] == []
    assert _ranks._store().num_keys() == 8


def test_a_store_that_fails_costs_one_line(share, monkeypatch, capsys):
    monkeypatch.setattr(_ranks, "_store", lambda: 1 / 0)
    assert [found for step in range(3) for found in share(0, step).worst(99)] == []
    assert capsys.readouterr().err.count("without the worst rank's figures") == 1
