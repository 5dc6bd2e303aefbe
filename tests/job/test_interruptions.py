"""Where memwatch's code runs on the job's thread, the job's own exceptions pass through it."""

import contextlib
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

import memwatch
from tests.support import capture, warnings_in

PACKAGE = os.path.dirname(memwatch.__file__)
WITH_MODULES = pytest.mark.job(MEMWATCH_MODULES="1")


class PreemptedError(Exception):
    pass


def interrupt_everywhere(work):
    """Runs `work` with a signal at its first call in memwatch, then at its second, and so on.

    Gives the number of runs that the signal ended.
    """

    def preempt(*_):
        raise PreemptedError

    def on_call(frame, event, _):
        nonlocal calls_left
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls_left -= 1
            if calls_left == 0:
                signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, preempt)
    interrupted = 0
    for place in range(1, 60):
        calls_left = place
        try:
            sys.setprofile(on_call)
            work()
        except PreemptedError:
            interrupted += 1
            continue
        finally:
            sys.setprofile(None)
        assert calls_left > 0, f"the exception was lost at call {place}"
    return interrupted


@WITH_MODULES
def test_a_signal_is_not_lost_while_a_module_is_named_or_forgotten():
    assert interrupt_everywhere(lambda: nn.Sequential(nn.ReLU())(torch.ones(1))) > 0


@pytest.mark.job(MEMWATCH="1")
def test_a_signal_is_not_lost_in_an_optimizers_step_and_later_steps_are_counted():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.step()  # in the first, torch imports a module and ignores any exception
    assert interrupt_everywhere(optimizer.step) > 0
    step = memwatch.profile("cpu").step
    optimizer.step()
    assert memwatch.profile("cpu").step == step + 1


@WITH_MODULES
def test_a_signal_is_not_lost_while_a_graph_is_forgotten(cuda):
    graphs = [capture(lambda: torch.zeros(1, device=cuda))[0] for _ in range(60)]
    # Python discards what a finalizer raises, so none of memwatch's Python may run in one.
    assert interrupt_everywhere(graphs.pop) == 0


@pytest.mark.parametrize(
    "handler",
    [
        "functools.partial(lambda _, *given: preempt(), 0)",
        "forgetful",
        "lambda number, frame: (signal.signal(number, signal.SIG_IGN), preempt())",
    ],
    ids=["partial", "forgetful", "once"],
)
def test_a_signal_is_not_lost_while_the_shim_is_built(python, tmp_path, handler):
    (compiler := tmp_path / "compiler").write_text("#!/bin/sh\nkill -USR1 $PPID\nexec sleep 60\n")
    compiler.chmod(0o755)
    code = f"""
        import functools, signal
        def preempt():
            raise TimeoutError("preempted")
        def forgetful(number, frame):
            del number, frame
            preempt()
        signal.signal(signal.SIGUSR1, {handler})
        try:
            import torch
        except TimeoutError as error:
            print(error)
    """
    done = python.run_code(code, MEMWATCH=1, CXX=compiler, MEMWATCH_CACHE_DIR=tmp_path / "cache")
    assert (done.stdout, warnings_in(done.stderr)) == ("preempted\n", [])


@WITH_MODULES
def test_a_new_module_can_be_called_as_near_the_recursion_limit_as_a_known_one():
    def deepest(make):
        for depth in range(sys.getrecursionlimit(), 0, -1):
            with contextlib.suppress(RecursionError):
                descend(depth, make())
                return depth

    def descend(depth, module):
        return descend(depth - 1, module) if depth else module(0)

    (known := nn.Identity())(0)
    assert deepest(nn.Identity) == deepest(lambda: known) > 0


@WITH_MODULES
def test_a_mocked_clock_is_left_to_the_job():
    with mock.patch("time.monotonic", side_effect=[1]):
        nn.Identity()(0)
        assert time.monotonic() == 1
