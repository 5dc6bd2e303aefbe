"""A server that evicts and captures graphs without end."""

from itertools import islice

import pytest
import torch

import memwatch
from tests import stand_in
from tests.support import MiB, assert_agrees_with_torch

pytestmark = pytest.mark.stress


def bytes_in_graph_pools():
    """From torch's own list. A MemPool's id starts with 0."""
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if each["segment_pool_id"][0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.job(MEMWATCH="1")
def test_memory_stays_flat_and_the_figures_right(cuda):
    from tests.programs.server import serve

    is_real = not stand_in.is_in_use()
    rounds, first, levels = serve(120 if is_real else 1000), None, []
    for answers in rounds if is_real else islice(rounds, 40):
        first = first or answers
        assert answers == first or not is_real  # where kernels do nothing
        assert_agrees_with_torch(cuda)
        now = memwatch.snapshot()
        assert now.graph_pool_bytes == bytes_in_graph_pools() > 0
        levels.append((now.allocated_bytes, now.reserved_bytes, now.graph_pool_bytes))
    print(f"{len(levels)} rounds; {now}")
    assert len(levels) >= 20
    allocated, reserved, in_pools = zip(*levels[2:], strict=True)
    assert len(set(allocated)) == len(set(in_pools)) == 1
    assert max(reserved) - reserved[0] <= 4 * MiB  # torch's cache takes a while to settle
    # An evicted graph's output waits for the graphs that were captured after it.
    assert now.graph_pool_released_bytes >= (len(levels) - 1) * now.graph_pool_bytes
