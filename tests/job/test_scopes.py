import asyncio
import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

import memwatch
from tests.support import MiB, block

pytestmark = pytest.mark.job


def figures(scope):
    return scope.peak_increase_bytes // MiB, scope.retained_bytes // MiB


def test_figures_are_live_inside_and_fixed_by_an_exception():
    scope = memwatch.scope("fails")

    def fail():
        with scope:
            kept = block(2, "cpu")
            assert figures(scope) == (2, 2)
            raise KeyError(len(kept))

    with pytest.raises(KeyError):
        fail()
    block(64, "cpu")
    assert figures(scope) == (2, 2)


def test_a_scope_can_be_used_again_but_not_inside_itself():
    scope = memwatch.scope("step")
    with pytest.raises(memwatch.MemwatchError, match="has not run yet"):
        _ = scope.retained_bytes
    for mib in (8, 2):
        with scope:
            block(mib, "cpu")
            with pytest.raises(memwatch.MemwatchError, match="open already"):
                scope.__enter__()
        assert figures(scope) == (mib, 0)


def test_a_decorator_measures_each_call_even_a_recursive_one(device):
    scope = memwatch.scope("descend")

    @scope
    def descend(depth):
        """Holds a block at each level."""
        held = block(16, device)
        return len(held) + (descend(depth - 1) if depth else 0)

    assert descend(2) == 48 * MiB
    assert figures(scope) == (48, 0)
    descend(0)
    assert figures(scope) == (16, 0)
    assert (descend.__name__, descend.__doc__) == ("descend", "Holds a block at each level.")


def test_a_decorator_covers_the_body_of_a_generator_or_a_coroutine():
    scope = memwatch.scope("lazy")

    @scope
    def generate():
        yield len(block(2, "cpu"))
        yield len(block(4, "cpu"))

    @scope
    async def wait():
        await asyncio.sleep(0)
        return len(block(8, "cpu"))

    assert (list(generate()), figures(scope)) == ([2 * MiB, 4 * MiB], (4, 0))
    assert (asyncio.run(wait()), figures(scope)) == (8 * MiB, (8, 0))
    assert inspect.iscoroutinefunction(wait)


def test_a_decorator_that_could_not_measure_is_refused():
    async def stream():
        yield

    with pytest.raises(TypeError, match="async generator"):
        memwatch.scope("stream")(stream)
    with pytest.raises(TypeError, match=r'write @memwatch.scope\("name"\)'):
        memwatch.scope(stream)


def test_a_decorator_keeps_no_tensor_alive():
    gc.disable()
    identity = memwatch.scope("identity")(lambda tensor: tensor)
    reference = weakref.ref(identity(block(1, "cpu")))
    assert reference() is None


@pytest.mark.stand_in
def test_a_scope_sees_only_its_own_device():
    with memwatch.scope("first") as first, memwatch.scope("second", device=1) as second:
        torch.cuda.set_device(1)
        block(16, "cuda:0"), block(32, "cuda:1")
    assert (figures(first), figures(second)) == ((16, 0), (32, 0))


@pytest.mark.job
def test_what_holds_a_scope_can_be_copied_and_pickled():
    model = torch.nn.Identity()
    with memwatch.scope("step", device="cpu") as model.scope:
        block(1, "cpu")
        made_inside = copy.deepcopy(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.scope.peak_increase_bytes == MiB
    with made_inside.scope:
        block(2, "cpu")
    assert made_inside.scope.peak_increase_bytes == 2 * MiB
