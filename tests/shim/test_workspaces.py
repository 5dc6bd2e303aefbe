"""A cuBLAS workspace stays for as long as a graph may use it, and no longer.

On the stand-in, a replay fails if its workspace has gone back to the driver. On a GPU, the matmul
is one that cuBLAS splits, so that it really writes to the workspace.
"""

import pytest
import torch

from tests import stand_in
from tests.shim.modes import in_every_mode
from tests.support import (
    IS_TORCH_2_9,
    MiB,
    block,
    capture,
    graph_pool_bytes,
    graph_pool_bytes_left,
    on_a_thread,
)

# From 2.15, torch keeps workspaces only when asked to. test_graph_model.py runs on its default.
pytestmark = [in_every_mode, pytest.mark.job(TORCH_CUBLAS_WORKSPACE_CACHE="1")]

ROWS = 32768


@pytest.fixture
def matmul(each_gpu):
    """Runs one into a fixed output, and so allocates nothing but a workspace."""
    made = []

    def run():
        if not made:
            dtype = torch.float32 if stand_in.is_in_use() else torch.bfloat16
            made.append(torch.ones(ROWS, 256, device="cuda", dtype=dtype))
            made.append(torch.zeros(256, 256, device="cuda", dtype=dtype))
        return torch.mm(made[0].T, made[0], out=made[1])

    return run


def assert_replays(graph, product):
    torch.cuda.empty_cache()
    bystander = torch.zeros(64 * MiB, dtype=torch.uint8, device="cuda")
    product.zero_()
    graph.replay()
    torch.cuda.synchronize()
    if not stand_in.is_in_use():
        assert product.min().item() == product.max().item() == ROWS
        assert not bystander.any()


def test_a_graphs_own_workspace_goes_back_with_it(each_gpu, matmul, mode):
    product, stream = matmul(), torch.cuda.Stream()
    for _ in range(2):
        graph, _ = capture(matmul, stream)
        assert graph_pool_bytes(each_gpu) > 0
        assert_replays(graph, product)
        graph.reset()
        assert graph_pool_bytes_left(each_gpu) == 0


@pytest.mark.parametrize("evicted", [0, 1])
def test_graphs_on_one_stream_keep_it_until_the_last_is_gone(each_gpu, matmul, mode, evicted):
    product, stream = matmul(), torch.cuda.Stream()
    graphs = [capture(lambda: (matmul(), len(block(200, "cuda"))), stream)[0] for _ in range(2)]
    graphs.pop(evicted).reset()
    assert graph_pool_bytes(each_gpu) < 300 * MiB
    assert_replays(graphs[0], product)
    graphs[0].reset()
    assert graph_pool_bytes_left(each_gpu) == 0


@pytest.mark.skipif(IS_TORCH_2_9, reason="memwatch evicts no workspace there")
def test_one_that_its_thread_may_be_launching_with_waits_for_that_thread(each_gpu, matmul, mode):
    matmul()
    graph, _ = capture(lambda: (matmul(), len(block(200, "cuda"))))
    on_a_thread(graph.reset)
    on_a_thread(lambda: capture(lambda: len(block(1, "cuda")))[0].reset())
    block(1, "cuda")  # a matmul can allocate and free between its fetch and its launch
    assert 0 < graph_pool_bytes(each_gpu) < 200 * MiB
    capture(lambda: len(block(1, "cuda")))[0].reset()
    assert graph_pool_bytes_left(each_gpu) == 0


def test_those_of_autograds_thread_do_not_pile_up(each_gpu, mode):
    weight = torch.ones(256, 256, device="cuda", requires_grad=True)
    levels, stream = [], torch.cuda.Stream()

    def step():
        product = weight @ weight
        torch.autograd.grad(product, weight, product.detach())

    def wait_for_autograds_thread():
        """It lets go of a backward's tensors after its caller has returned, and before the next."""
        nothing = torch.empty(0, device="cuda", requires_grad=True)
        torch.autograd.grad(nothing.clone(), nothing, nothing.detach())

    step()
    for _ in range(6):
        graph, _ = capture(step, stream)
        wait_for_autograds_thread()
        graph.replay()
        graph.reset()
        levels.append(graph_pool_bytes(each_gpu))
    assert levels == levels[:1] * 6


def test_a_graph_on_another_stream_does_not_keep_it(each_gpu, matmul, mode):
    product = matmul()
    first, _ = capture(matmul)
    alone = graph_pool_bytes(each_gpu)
    second, _ = capture(matmul)
    first.reset()
    assert graph_pool_bytes_left(each_gpu) == alone
    assert_replays(second, product)


def test_a_stream_that_joins_without_allocating_keeps_it(each_gpu, matmul, mode):
    product, stream = matmul(), torch.cuda.Stream()
    first, _ = capture(matmul, stream)

    def on_the_side():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            matmul()
        torch.cuda.current_stream().wait_stream(stream)

    second, _ = capture(on_the_side)
    first.reset()
    assert_replays(second, product)
    second.reset()
    assert graph_pool_bytes_left(each_gpu) == 0


def test_a_capture_ended_from_outside_python_keeps_it(each_gpu, matmul, mode):
    product, stream = matmul(), torch.cuda.Stream()
    torch.cuda.CUDAGraph.capture_end = torch.cuda.CUDAGraph.capture_end.__wrapped__
    first, second = (capture(matmul, stream)[0] for _ in range(2))
    first.reset()
    assert_replays(second, product)
    second.reset()
    assert graph_pool_bytes_left(each_gpu) == 0


def test_one_from_a_warm_up_outlives_torchs_clearing_of_it(each_gpu, matmul, mode):
    product, stream = matmul(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch._C._cuda_clearCublasWorkspaces()
    without = torch.cuda.memory_allocated()
    with torch.cuda.stream(stream):
        matmul()
    graph, _ = capture(matmul, stream)
    torch._C._cuda_clearCublasWorkspaces()
    assert_replays(graph, product)
    del graph
    assert torch.cuda.memory_allocated() == without


def test_clearing_one_that_only_its_own_pool_uses_frees_it_as_inductor_expects(
    each_gpu, matmul, mode
):
    product = matmul()
    graph, _ = capture(matmul)
    torch._C._cuda_clearCublasWorkspaces()
    assert torch._C._cuda_checkPoolLiveAllocations(int(each_gpu[-1]), graph.pool(), set())
    assert_replays(graph, product)


def test_the_owner_can_be_reset_in_the_middle_of_a_capture_that_uses_it(each_gpu, matmul, mode):
    product, stream = matmul(), torch.cuda.Stream()
    first, _ = capture(matmul, stream)
    second, _ = capture(lambda: (matmul(), first.reset()), stream, capture_error_mode="relaxed")
    assert_replays(second, product)
    second.reset()
    assert graph_pool_bytes_left(each_gpu) == 0


def test_holding_it_back_does_not_stop_a_handle_from_being_used_again(each_gpu, matmul, mode):
    product, handle = matmul(), torch.cuda.graph_pool_handle()
    first, survivor, again = (torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(first, pool=handle):
        matmul()
    with torch.cuda.graph(survivor):
        matmul()
    first.reset()
    torch._C._cuda_clearCublasWorkspaces()  # as torch does by itself after 2.11
    with torch.cuda.graph(again, pool=handle):
        matmul()
    assert again.pool() == handle
    assert_replays(survivor, product)
    assert_replays(again, product)
    survivor.reset(), again.reset()
    assert graph_pool_bytes_left(each_gpu) == 0
