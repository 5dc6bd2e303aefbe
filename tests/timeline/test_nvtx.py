import os
import sys
from pathlib import Path

import pytest
import torch

from tests import stand_in
from tests.support import MiB, warnings_in

HAS_NVTX = int((torch.version.cuda or "0").partition(".")[0]) >= 13
JOB = """
import memwatch
from tests.timeline.traces import *
model, source = model_of(a=Layer(forward=64)), source_on("{device}")
with memwatch.scope("step"):
    run_backward(model(source))
memwatch.mark("done")
"""


@pytest.mark.skipif(not HAS_NVTX, reason="NVTX needs a CUDA 13 build of torch")
def test_a_tool_gets_the_spans_and_counters(python, tmp_path, cuda):
    stand_in.compile_library("tool.so", ["nvtx_tool.cpp"], tmp_path / "tool.so")
    variables = {
        "NVTX_INJECTION64_PATH": tmp_path / "tool.so",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
    }
    output = python.run_code(JOB.format(device=cuda), MEMWATCH_NVTX=1, **variables).stdout
    lines = [line.split("\t") for line in output.splitlines()]
    assert [" ".join(line) for line in lines if line[0] != "count"] == [
        *("start step 4", "push Sequential 1", "push a 1", "pop", "pop"),
        *("start backward 2", "start Sequential 2", "start a 2"),
        *("end a", "end Sequential", "end backward", "end step", "mark done 0"),
    ]
    for counter in ("allocated", "peak"):
        values = [int(line[2]) for line in lines if line[1:2] == [f"{cuda} {counter} bytes"]]
        assert max(values) == 64 * MiB + 512


def test_with_no_tool_it_is_silent_unless_torch_came_without_nvtx(python):
    done = python.run_code("import torch; torch.nn.ReLU()(torch.ones(1))", MEMWATCH_NVTX=1)
    assert len(warnings_in(done.stderr)) == (not HAS_NVTX)
