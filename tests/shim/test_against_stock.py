"""Random programs of graphs give the same values and errors as they do on stock torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "programs" / "random_graphs.py"


@pytest.mark.parametrize("allocator", [None, "expandable_segments:True"])
def test_random_programs_of_graphs(python, cuda, request, allocator):
    count = 1000 if request.node.get_closest_marker("gpu") else 60

    def run(**variables):
        process = python.start(PROGRAM, count, PYTORCH_CUDA_ALLOC_CONF=allocator, **variables)
        output, errors = process.communicate()
        rows = [json.loads(line) for line in output.splitlines()]
        return rows[::2], [row["left_in_pools"] for row in rows[1::2]], errors

    with ThreadPoolExecutor() as threads:
        settings = [{}, {"MEMWATCH": 1}, {"MEMWATCH_NO_CACHING": 1}]
        (expected, left_by_stock, said), *watched = threads.map(lambda each: run(**each), settings)
    assert len(expected) == count, said
    assert "ended by" not in json.dumps(expected)
    assert any(left_by_stock)
    for seen, left, errors in watched:
        for ours, stocks in zip(seen, expected, strict=False):
            assert ours == stocks
        assert left == [0] * count, errors
        assert "memwatch: " not in errors
