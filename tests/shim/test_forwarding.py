"""torch's own features work through the shim, and the figures follow them."""

import ctypes
import threading

import pytest
import torch

import memwatch
from tests.shim.modes import EXPANDABLE, in_every_mode
from tests.support import IS_TORCH_2_9, MiB, assert_agrees_with_torch, block, capture, eventually

pytestmark = pytest.mark.job(MEMWATCH="1")


def test_torch_still_sees_its_native_backend(cuda):
    kept = block(2, cuda)
    assert torch.cuda.get_allocator_backend() == "native"
    assert torch.accelerator.memory_allocated() == len(kept)
    if not IS_TORCH_2_9:
        assert torch.accelerator.get_memory_info()[1] == torch.cuda.mem_get_info()[1]
    assert torch._C._has_Standard_Deleter(kept.untyped_storage()._cdata)
    assert memwatch.snapshot().allocations == 1


def test_cpp_code_that_asks_c10_for_the_allocator_gets_the_shim(cuda):
    c10, c10_cuda = (ctypes.CDLL(f"{torch.__path__[0]}/lib/lib{n}.so") for n in ("c10", "c10_cuda"))
    current = ctypes.c_void_p.in_dll(c10_cuda, "_ZN3c104cuda20CUDACachingAllocator9allocatorE")
    get_allocator = c10._ZN3c1012GetAllocatorERKNS_10DeviceTypeE
    get_allocator.restype = ctypes.c_void_p
    assert get_allocator(ctypes.byref(ctypes.c_int8(1))) == current.value


def test_raw_allocations_are_counted(cuda):
    address = torch.cuda.caching_allocator_alloc(16 * MiB)
    assert memwatch.snapshot().allocated_bytes == 16 * MiB
    torch.cuda.caching_allocator_delete(address)
    assert memwatch.snapshot().allocated_bytes == 0


def test_record_stream_holds_a_block_back(cuda):
    tensor = block(16, cuda)
    tensor.record_stream(torch.cuda.Stream())
    del tensor
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 16 * MiB
    assert_agrees_with_torch(cuda)


def test_the_memory_fraction_is_enforced_after_a_retry(cuda):
    fraction = 256 * MiB / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    block(128, cuda)
    block(192, cuda)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        block(512, cuda)
    assert memwatch.snapshot().ooms == torch.cuda.memory_stats()["num_ooms"] == 1
    assert_agrees_with_torch(cuda)


def test_the_jobs_oom_observer_is_called(cuda):
    seen = []
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: seen.append(size))
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 20, cuda)
    assert seen == [1 << 40]


@pytest.mark.skipif(IS_TORCH_2_9, reason="it has no metadata")
def test_history_and_its_metadata_are_recorded(cuda):
    torch.cuda.memory._record_memory_history(stacks="python")
    torch.cuda.memory._set_memory_metadata("warm-up")
    kept = block(2, cuda)
    (entry,) = [
        e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] == "alloc"
    ]
    assert (entry["addr"], entry["user_metadata"]) == (kept.data_ptr(), "warm-up")
    assert torch.cuda.memory._get_memory_metadata() == "warm-up"
    assert torch._C._cuda_isHistoryEnabled()


def test_a_users_pool_is_counted(cuda):
    pool = torch.cuda.MemPool(**{} if IS_TORCH_2_9 else {"no_split": True})
    with torch.cuda.use_mem_pool(pool):
        kept = block(2, cuda)
    assert [segment["address"] for segment in pool.snapshot()] == [kept.data_ptr()]
    assert_agrees_with_torch(cuda)
    del kept, pool
    assert memwatch.snapshot().reserved_bytes == 0


def test_a_graph_replays_and_the_figures_do_not_move(cuda):
    source = torch.arange(1024).to(cuda)
    graph, copy = capture(source.clone)
    before = memwatch.snapshot()
    graph.replay()
    assert copy.cpu().tolist() == list(range(1024))
    assert memwatch.snapshot() == before
    assert_agrees_with_torch(cuda)


def test_restoring_a_pools_checkpoint_is_counted(cuda):
    source = block(16, cuda)
    graph, output = capture(source.clone)
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    del output
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert memwatch.snapshot().allocated_bytes >= 32 * MiB
    assert_agrees_with_torch(cuda)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot restore segments")
@EXPANDABLE
@pytest.mark.parametrize("other_is_current", [False, True])
def test_restored_segments_are_counted(each_gpu, other_is_current):
    kept = block(64, each_gpu)
    address, segments = kept.data_ptr(), torch.cuda.memory_snapshot()
    del kept
    torch.cuda.empty_cache()
    pool = torch.cuda.MemPool()
    with torch.cuda.device(0 if other_is_current else each_gpu):
        torch.cuda.memory._restore_expandable_segments(segments, pool.id, each_gpu)
    assert memwatch.snapshot(each_gpu).reserved_bytes >= 64 * MiB
    assert_agrees_with_torch(each_gpu)
    with torch.cuda.use_mem_pool(pool):
        assert block(64, each_gpu).data_ptr() == address


@in_every_mode
def test_a_lazy_clone_keeps_its_own_values(cuda, mode):
    source = torch.arange(1024).to(cuda)
    clone = torch._lazy_clone(source)
    clone.copy_(torch.zeros(1024, dtype=torch.int64))
    assert source.cpu().tolist() == list(range(1024))
    assert clone.cpu().tolist() == [0] * 1024
    assert memwatch.snapshot().allocated_bytes == 2 * source.nbytes
    del source, clone
    assert memwatch.snapshot().allocated_bytes == 0


def test_memwatchs_calls_on_another_thread_do_not_spoil_a_capture(cuda):
    source, seen = block(2, cuda), []

    def look():
        with memwatch.scope("bystander"):
            memwatch.reset_peaks()
            seen.append(memwatch.snapshot())

    def work():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return source.clone()

    graph, _ = capture(work)
    graph.replay()
    assert seen[0].allocated_bytes >= len(source)


@pytest.mark.stand_in
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("entry_point", ["tensor", "raw"])
def test_a_second_gpu_can_come_into_play_while_threads_use_the_first(first, entry_point):
    stop, second = threading.Event(), 1 - first

    def churn(index):
        pieces = [block(size / 8, index) for size in range(1, 50)]
        while not stop.is_set():
            torch._foreach_add(pieces, 1.5)  # many allocations in C++, without the GIL

    threads = [threading.Thread(target=churn, args=[index]) for index in (first, first, second)]
    try:
        threads[0].start(), threads[1].start()
        eventually(lambda: memwatch.snapshot(first).allocations > 2000)
        if entry_point == "raw":
            torch.cuda.caching_allocator_alloc(MiB, second)
        threads[2].start()
        eventually(lambda: memwatch.snapshot(second).allocations > 2000)
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    torch.cuda.empty_cache()
    for index in (0, 1):
        assert_agrees_with_torch(index)
        counted = torch.cuda.memory_stats(index)["allocation.all.allocated"]
        assert memwatch.snapshot(index).allocations == counted


@pytest.mark.stand_in
@pytest.mark.parametrize("no_caching", [0, 1])
def test_the_current_device_stays_as_the_job_left_it(python, no_caching):
    code = """
        import torch
        kept = [torch.empty(1 << 20, device=index) for index in (0, 1)]
        torch.cuda.reset_accumulated_memory_stats()
        print(torch.cuda.current_device())
        torch.cuda.set_per_process_memory_fraction(0.5, 1), torch.cuda.set_device(0)
        kept.clear()
        print(torch.cuda.current_device())
    """
    assert python.run_code(code, MEMWATCH=1, MEMWATCH_NO_CACHING=no_caching).stdout == "0\n0\n"
