"""A pool's block that was alive during a graph's capture stays mapped while that graph lives."""

import gc
import threading

import pytest
import torch

import memwatch
from tests.shim.modes import CACHED, in_every_mode
from tests.support import MiB, assert_agrees_with_torch, block, capture, graph_pool_bytes

NUMBERS = list(range(1000))


def write_a_table(**options):
    """A graph with a temporary of 200 MiB, and an output of 40 that starts with NUMBERS."""
    source = torch.tensor(NUMBERS, dtype=torch.int64).cuda()

    def work():
        table = block(40, "cuda").view(torch.int64)
        block(200, "cuda")
        table[:1000].copy_(source)
        return [table]

    writer, table = capture(work, **options)
    writer.replay()
    torch.cuda.synchronize()
    return writer, table


def read(table, **options):
    """A graph that copies from the table, and has nothing in its own pool."""
    result = torch.empty(1000, dtype=torch.int64, device="cuda")
    return capture(lambda: result.copy_(table[0][:1000]), **options)


def assert_reads(reader, result):
    reader.replay()
    assert result.tolist() == NUMBERS


@in_every_mode
@pytest.mark.parametrize("first_to_go", ["table", "writer"])
def test_the_block_stays_and_the_rest_of_its_pool_goes(each_gpu, mode, first_to_go):
    writer, table = write_a_table()
    reader, result = read(table)
    steps = [table.clear, writer.reset]
    for step in steps if first_to_go == "table" else reversed(steps):
        step()
    assert graph_pool_bytes(each_gpu) == 40 * MiB
    assert_reads(reader, result)
    reader.reset()
    assert graph_pool_bytes(each_gpu) == 0


@CACHED
def test_it_goes_with_the_last_graph_that_was_captured_in_its_life(cuda):
    earlier = read([torch.empty(1000, dtype=torch.int64, device=cuda)])
    writer, table = write_a_table()
    readers = [read(table) for _ in range(2)]
    table.clear()
    later = read([earlier[1].clone()])
    writer.reset()
    readers.pop()
    assert_reads(*readers[0])
    readers.pop()
    assert graph_pool_bytes() == 0
    del earlier, later


@CACHED
@pytest.mark.parametrize("end", ["reset", "destroy", "collect"])
def test_a_graph_of_a_shared_pool_lets_go_before_the_pool_does(cuda, end):
    keeper = read([torch.empty(1000, dtype=torch.int64, device=cuda)])
    writer, table = write_a_table()
    readers = [read(table, pool=keeper[0].pool())[0]]
    table.clear(), writer.reset()
    assert graph_pool_bytes() == 40 * MiB
    if end == "collect":
        readers[0].cycle = readers[0]
    readers[0].reset() if end == "reset" else readers.clear()
    gc.collect()
    assert graph_pool_bytes() == 0


@CACHED
def test_a_later_graph_of_its_own_pool_reuses_it_as_in_stock_torch(cuda):
    writer, table = write_a_table()
    reader, result = read(table)
    address = table.pop().data_ptr()
    stream = next(s for s in torch.cuda.memory_snapshot() if s["address"] == address)["stream"]
    sharer, reused = capture(
        lambda: block(40, cuda).data_ptr(), torch.cuda.ExternalStream(stream), pool=writer.pool()
    )
    assert reused == address
    writer.reset(), sharer.reset()
    assert_reads(reader, result)
    reader.reset()
    assert graph_pool_bytes() == 0


@in_every_mode
def test_torchs_figures_count_it_as_freed_when_the_job_frees_it(each_gpu, mode):
    writer, table = write_a_table()
    reader = read(table)
    before = torch.cuda.memory_stats()
    table.clear()
    torch.cuda.reset_peak_memory_stats(), memwatch.reset_peaks()
    block(2, "cuda")
    after = torch.cuda.memory_stats()
    now = before["allocated_bytes.all.current"] - 40 * MiB
    assert after["allocated_bytes.all.current"] == now
    assert after["allocated_bytes.all.peak"] == now + 2 * MiB
    assert after["allocation.all.current"] == before["allocation.all.current"] - 1
    assert sum(each["allocated_size"] for each in torch.cuda.memory_snapshot()) == now
    writer.reset()
    assert_agrees_with_torch(each_gpu)
    del reader


@pytest.mark.job
def test_torchs_peak_from_before_a_late_start_still_stands(cuda):
    block(500, cuda)
    memwatch.enable()
    writer, table = write_a_table()
    reader = read(table)
    table.clear()
    assert torch.cuda.max_memory_allocated() == 500 * MiB
    del writer, reader


@CACHED
def test_inductors_check_of_a_pool_finds_it_freed(cuda):
    writer, table = write_a_table()
    reader = read(table)
    table.clear()
    assert torch._C._cuda_checkPoolLiveAllocations(0, writer.pool(), set())
    writer.reset()
    assert_reads(*reader)


@CACHED
def test_emptying_the_cache_takes_it_as_in_stock_torch(cuda):
    writer, table = write_a_table()
    reader = read(table)
    table.clear(), writer.reset()
    torch.cuda.empty_cache()
    assert graph_pool_bytes() == 0
    del reader


@pytest.mark.stand_in
@CACHED
def test_a_graph_on_another_device_has_a_claim_too():
    writer, table = write_a_table()
    with torch.cuda.device(1):
        other = capture(lambda: len(block(1, "cuda")))[0]
    table.clear(), writer.reset()
    assert graph_pool_bytes("cuda:0") == 40 * MiB
    other.reset()
    assert graph_pool_bytes("cuda:0") == 0


@CACHED
def test_a_free_that_races_with_the_release_loses_nothing(cuda):
    for _ in range(50):
        writer, table = write_a_table()
        reader, start = read(table), threading.Barrier(2)
        thread = threading.Thread(target=lambda: (start.wait(), table.clear()))  # noqa: B023
        thread.start()
        start.wait()
        writer.reset()
        thread.join()
        assert_reads(*reader)
        reader[0].reset()
        assert graph_pool_bytes() == 0
