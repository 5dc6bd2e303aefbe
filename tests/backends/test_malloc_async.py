"""What only torch's cudaMallocAsync allocator has."""

import ctypes
import time

import pytest
import torch

import memwatch
from tests import stand_in
from tests.profile.sites import check_sums
from tests.support import (
    MiB,
    assert_agrees_with_torch,
    block,
    capture,
    eventually,
    figures_by_device,
    own_entries,
    warnings_in,
)

pytestmark = pytest.mark.malloc_async


def call_cuda(name, *arguments):
    assert getattr(ctypes.CDLL(None), name)(*arguments) == 0


def grow_the_pool(mib):
    """With no rise in torch's blocks, as when the pool's free space is in fragments."""
    address = ctypes.c_void_p()
    call_cuda("cudaMallocAsync", ctypes.byref(address), ctypes.c_size_t(mib * MiB), None)
    call_cuda("cudaFreeAsync", address, None)


def trim_the_pool():
    """With no call to torch's allocator, as when the driver needs the memory."""
    pool = ctypes.c_void_p()
    torch.cuda.synchronize()
    call_cuda("cudaDeviceGetDefaultMemPool", ctypes.byref(pool), 0)
    call_cuda("cudaMemPoolTrimTo", pool, ctypes.c_size_t(0))


@pytest.mark.job(MEMWATCH="1")
def test_each_gpu_counts_exact_sizes_and_reserves_what_its_pool_does(each_gpu):
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 513, 70 * MiB + 1)]
    assert memwatch.snapshot().allocated_bytes == 70 * MiB + 515
    assert_agrees_with_torch(each_gpu)
    kept.pop()
    torch.cuda.empty_cache()
    assert memwatch.snapshot().reserved_bytes < 70 * MiB
    assert_agrees_with_torch(each_gpu)


@pytest.mark.stand_in
@pytest.mark.job(MEMWATCH="1")
def test_blocks_that_the_pool_has_room_for_ask_the_driver_nothing():
    block(100, "cuda")
    asked_before = stand_in.pool_questions()
    kept = [block(mib, "cuda") for mib in (60, 30, 1)]
    assert stand_in.pool_questions() == asked_before > 0
    kept.append(block(100, "cuda"))
    assert stand_in.pool_questions() > asked_before
    assert_agrees_with_torch("cuda:0")


@pytest.mark.job(MEMWATCH="1")
def test_the_record_follows_the_pool_with_no_allocation_or_reader(cuda):
    def recorded_bytes():
        return figures_by_device(own_entries()[0]).get(cuda, {}).get("reserved_bytes")

    block(1, cuda)
    grow_the_pool(200)
    assert torch.cuda.memory_reserved() >= 200 * MiB
    eventually(lambda: recorded_bytes() == torch.cuda.memory_reserved())


@pytest.mark.job(MEMWATCH="1")
def test_the_peak_of_reserved_bytes_survives_a_trim_that_torch_did_not_make(cuda):
    block(1, cuda)
    grow_the_pool(200)
    trim_the_pool()
    assert memwatch.snapshot().peak_reserved_bytes >= 200 * MiB
    assert_agrees_with_torch(cuda, peaks=False)
    assert memwatch.snapshot().peak_reserved_bytes == torch.cuda.max_memory_reserved()


@pytest.mark.job(MEMWATCH="1")
def test_a_peak_of_reserved_bytes_below_the_pools_high_survives_an_emptied_cache(cuda):
    block(400, cuda)
    torch.cuda.empty_cache()
    memwatch.reset_peaks()
    grow_the_pool(200)
    highest_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert 200 * MiB <= memwatch.snapshot().peak_reserved_bytes == highest_bytes < 400 * MiB


@pytest.mark.job(MEMWATCH="1")
def test_a_reset_forgets_a_peak_of_reserved_bytes_that_nobody_had_read(cuda):
    block(1, cuda)
    grow_the_pool(200)
    trim_the_pool()
    memwatch.reset_peaks()
    assert memwatch.snapshot().peak_reserved_bytes < 200 * MiB


@pytest.mark.stand_in
def test_the_pools_growth_is_never_taken_for_memory_outside_torch(python):
    code = """
        import ctypes, torch
        from memwatch._runtime.counting import library
        kept = torch.empty(1, device="cuda")
        cuda, address = ctypes.CDLL(None), ctypes.c_void_p()
        for mib in (100, 200, 300):
            cuda.cudaMallocAsync(ctypes.byref(address), ctypes.c_size_t(mib << 20), None)
            cuda.cudaFreeAsync(address, None)
            print(library().read_outside(0)[0])
    """
    assert python.run_code(code, MEMWATCH=1).stdout.split() == [str(stand_in.CONTEXT_BYTES)] * 3


@pytest.mark.job
def test_a_late_start_takes_in_older_blocks_and_their_frees(cuda):
    older = [block(3, cuda), block(30, cuda)]
    with memwatch.scope("work") as scope:
        newer = block(8, cuda)
        older.pop()
    assert (scope.peak_increase_bytes, scope.retained_bytes) == (newer.nbytes, -22 * MiB)
    assert_agrees_with_torch(cuda, peaks=False)


@pytest.mark.job
def test_a_block_that_takes_an_older_ones_place_makes_no_false_peak(cuda):
    older = [block(64, cuda)]
    with memwatch.scope("work") as scope:
        older.clear()
        block(64, cuda)
    assert scope.peak_increase_bytes == 0


@pytest.mark.job(MEMWATCH="1")
def test_another_streams_block_is_counted_during_a_capture(cuda):
    def allocate_on_the_default_stream():
        with torch.cuda.stream(torch.cuda.default_stream()):
            return block(8, cuda)

    _, kept = capture(allocate_on_the_default_stream, capture_error_mode="relaxed")
    assert memwatch.snapshot().allocated_bytes == pytest.approx(kept.nbytes, abs=1024)


@pytest.mark.job(MEMWATCH="1")
def test_a_capture_is_not_spoilt_and_its_blocks_are_not_the_pools(cuda):
    source = torch.arange(1 << 20, dtype=torch.int32).to(cuda)
    graph, (output, _) = capture(lambda: (source.clone().clone(), memwatch.snapshot()))
    graph.replay()
    assert output[-1].item() == (1 << 20) - 1
    assert memwatch.snapshot().allocated_bytes == pytest.approx(source.nbytes, abs=1024)
    check_sums(cuda)


@pytest.mark.job(MEMWATCH="1")
def test_the_samplers_turns_spoil_no_capture_that_torch_knows_nothing_of(cuda):
    block(1, cuda)
    stream, graph = ctypes.c_void_p(torch.cuda.Stream().cuda_stream), ctypes.c_void_p()
    call_cuda("cudaStreamBeginCapture", stream, 0)  # in the mode that binds every thread
    time.sleep(0.6)
    call_cuda("cudaStreamEndCapture", stream, ctypes.byref(graph))


@pytest.mark.job(MEMWATCH="1")
def test_raw_blocks_and_blocks_of_two_streams_are_counted(cuda):
    shared = block(8, cuda)
    shared.record_stream(torch.cuda.Stream())
    address = torch.cuda.caching_allocator_alloc(4 * MiB)
    del shared
    assert memwatch.snapshot().allocated_bytes == 4 * MiB
    torch.cuda.caching_allocator_delete(address)
    assert_agrees_with_torch(cuda)


@pytest.mark.job(MEMWATCH="1")
def test_a_workspace_is_no_activation(cuda):
    layer = torch.nn.Linear(512, 512, bias=False).to(cuda)
    output = layer(torch.empty(512, 512, device=cuda))
    assert memwatch.profile().by("kind")["activations"] == output.nbytes


def test_a_leak_gets_its_verdict(python, cuda):
    code = """
        import torch
        torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
        history = []
        while True:
            history.append(torch.empty(1 << 20, device="cuda"))
    """
    stderr = python.run_code(code, status=1, MEMWATCH=1).stderr
    assert "Verdict: leak" in stderr
    assert "history" in stderr.partition("Traceback")[0]


def test_a_feature_that_cannot_apply_says_so_in_one_line(python, cuda):
    code = """
        import memwatch, torch
        torch.empty(3, device="cuda")
        print(memwatch.snapshot().allocations)
    """
    done = python.run_code(code, MEMWATCH_NO_CACHING=1, MEMWATCH_RELEASE_POOLS=1)
    (warning,) = warnings_in(done.stderr)
    assert "MEMWATCH_NO_CACHING and MEMWATCH_RELEASE_POOLS, which cannot apply" in warning
    assert done.stdout == "1\n"


def test_a_cache_that_the_fraction_does_not_count_is_no_cause(python, cuda):
    code = """
        import torch
        torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
        torch.empty(500 << 18, device="cuda")
        kept = torch.empty(200 << 18, device="cuda")
        torch.empty(400 << 18, device="cuda")
    """
    stderr = python.run_code(code, status=1, MEMWATCH=1).stderr
    assert "tensors 200.00 MiB left 312.00 MiB" in stderr
    assert "expandable_segments" not in stderr


@pytest.mark.job
@pytest.mark.preload("torch._dynamo")
def test_a_plan_gives_the_peak_of_a_larger_batch(cuda):
    layers = [torch.nn.Linear(512, 512, bias=False) for _ in range(4)]
    model = torch.nn.Sequential(*layers).to(cuda)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)

    def step(batch):
        output = model(batch.to(cuda))
        output.backward(torch.ones_like(output))
        optimizer.step()
        optimizer.zero_grad()

    planned = memwatch.plan(step, torch.zeros(8, 512), batch_size=8192).options[0]
    memwatch.reset_peaks()
    step(torch.zeros(8192, 512))
    peak_bytes = memwatch.snapshot().peak_allocated_bytes
    assert planned.peak_allocated_bytes == pytest.approx(peak_bytes, rel=0.03)

    # This allocator's fraction limits what is allocated, so the pool's gaps need no room in it.
    torch.cuda.set_per_process_memory_fraction(1.1 * peak_bytes / torch.cuda.mem_get_info()[1])
    largest_batch = memwatch.plan(step, torch.zeros(8, 512)).options[0].largest_batch
    step(torch.zeros(largest_batch, 512))
    with pytest.raises(torch.OutOfMemoryError):
        step(torch.zeros(int(1.15 * largest_batch), 512))
