"""enable(), and late starts."""

import multiprocessing
import threading

import pytest
import torch

import memwatch
from tests.support import (
    MiB,
    assert_agrees_with_torch,
    block,
    eventually,
    figures_by_device,
    own_entries,
)


@pytest.mark.job
def test_enable_writes_one_record_however_often_it_is_called(device):
    assert memwatch.enable() is True
    kept = block(2, device)
    assert memwatch.enable() is True
    (entry,) = eventually(lambda: [entry for entry in own_entries() if entry.record.figures])
    assert entry.alive
    assert figures_by_device(entry)[device]["allocated_bytes"] == len(kept)


@pytest.mark.job
@pytest.mark.parametrize("start", ["enable", "snapshot", "reset_peaks"])
def test_a_late_start_counts_what_is_there_and_peaks_from_then_on(cuda, start):
    kept = block(16, cuda)
    block(256, cuda)
    getattr(memwatch, start)()
    block(32, cuda)
    snapshot = memwatch.snapshot()
    assert (snapshot.allocated_bytes, snapshot.peak_allocated_bytes) == (len(kept), 48 * MiB)
    assert snapshot.allocations == 1
    assert torch.cuda.max_memory_allocated() == 272 * MiB
    assert_agrees_with_torch(cuda, peaks=False)


@pytest.mark.job
def test_older_storages_that_are_resized_are_counted(cuda):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    older = block(16, last).untyped_storage()
    memwatch.enable()
    with memwatch.scope("resize", device=last) as scope:
        older.resize_(64 * MiB)  # both blocks are live while the content is copied
        older.resize_(0)
    assert (scope.peak_increase_bytes, scope.retained_bytes) == (64 * MiB, -16 * MiB)
    assert_agrees_with_torch(last)


@pytest.mark.job
def test_a_start_after_cuda_is_initialised_but_before_its_first_tensor(cuda):
    torch.cuda.init()
    memwatch.enable()
    block(16, cuda)
    assert memwatch.snapshot().peak_allocated_bytes == 16 * MiB
    assert_agrees_with_torch(cuda)


@pytest.mark.job
def test_a_late_start_while_other_threads_allocate(cuda):
    gpus, stop, started = range(torch.cuda.device_count()), threading.Event(), set()

    def churn(number):
        held = []
        while not stop.is_set():
            held = [*held[-3:], block(1 + number, number % len(gpus))]
            started.add(number)

    threads = [threading.Thread(target=churn, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(started) == 4)
    memwatch.enable()
    eventually(lambda: all(memwatch.snapshot(index).allocations > 1000 for index in gpus))
    stop.set()
    for thread in threads:
        thread.join()
    for index in gpus:
        assert_agrees_with_torch(index, peaks=False)
        assert memwatch.snapshot(index).peak_allocated_bytes > 0
        assert memwatch.snapshot(index).peak_allocated_bytes <= torch.cuda.max_memory_allocated(
            index
        )


@pytest.mark.job(MEMWATCH="1")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_never_hangs_while_other_threads_allocate():
    stop, running = threading.Event(), threading.Barrier(4, timeout=60)

    def churn():
        # A thread's first operator takes a mutex of torch's, which a fork would leave locked.
        pieces = [torch.empty(8) for _ in range(500)]
        torch._foreach_add(pieces, 1)
        running.wait()
        while not stop.is_set():
            torch._foreach_add(pieces, 1)  # many allocations in C++, without the GIL

    def allocate():
        before = memwatch.snapshot()
        kept = [block(0.25, "cpu") for _ in range(100)]
        assert (memwatch.snapshot() - before).allocated_bytes == sum(map(len, kept))

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        running.wait()
        for _ in range(40):
            child = multiprocessing.get_context("fork").Process(target=allocate)
            child.start()
            try:
                child.join(20)
                assert child.exitcode == 0
            finally:
                child.kill()
                child.join()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
