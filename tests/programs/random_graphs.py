"""Runs seeded random programs of CUDA graphs, and prints a line of what each saw. No memwatch here.

    python random_graphs.py COUNT [FIRST_SEED]

Graphs read and write each other's tensors, and go on doing so after those are freed. A program does
only what stock torch runs, and looks at a value only where that does not depend on which free
block the allocator chose.
"""

import json
import math
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count

import torch

STEPS = 40
ENDS = (slice(None, 4), slice(-4, None))  # all that is read or written of a tensor
LENGTHS = (64, 200_000, 700_000, 3_000_000, 6_000_000)  # from small segments to several pages
# There, stock torch can miscount a dead pool that it releases round live tensors, and assert.
IS_EXPANDABLE = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


@dataclass(eq=False)
class Buffer:
    tensor: torch.Tensor | None
    pool: tuple | None
    born: int
    died: float = math.inf
    is_known: bool = False
    is_mapped: bool = True

    def may_share_memory_with(self, other):
        return self.pool == other.pool and (self.died < other.born or other.died < self.born)


@dataclass(eq=False)
class Graph:
    graph: torch.cuda.CUDAGraph
    pool: tuple
    copies: list = field(default_factory=list)  # (source, target)


class Program:
    def __init__(self, seed, streams, other_thread):
        self.random, self.streams, self.other_thread = random.Random(seed), streams, other_thread
        self.clock, self.seen = count(), []
        self.buffers, self.graphs, self.spent = [], [], []
        self.fill(self.allocate(None))  # in no pool, and never freed

    def live(self):
        return [buffer for buffer in self.buffers if buffer.tensor is not None]

    def allocate(self, pool):
        tensor = torch.empty(self.random.choice(LENGTHS), dtype=torch.int32, device="cuda")
        self.buffers.append(Buffer(tensor, pool, next(self.clock)))
        return self.buffers[-1]

    def note_write(self, target, is_known):
        for buffer in self.buffers:
            buffer.is_known &= not buffer.may_share_memory_with(target)
        target.is_known = is_known

    def on_some_thread(self, work):
        self.other_thread.submit(work).result() if self.random.random() < 0.2 else work()

    def fill(self, buffer=None):
        buffer = buffer or self.random.choice(self.live())
        for end in ENDS:
            numbers = [self.random.randrange(1 << 20) for _ in range(4)]
            buffer.tensor[end].copy_(torch.tensor(numbers, dtype=torch.int32))
        self.note_write(buffer, True)

    def free(self):
        if in_pools := self.live()[1:]:
            buffer = self.random.choice(in_pools)
            self.on_some_thread(lambda: setattr(buffer, "tensor", None))
            buffer.died = next(self.clock)

    def evict(self):
        if self.graphs:
            graph = self.graphs.pop(self.random.randrange(len(self.graphs)))
            if self.random.random() < 0.5:
                self.on_some_thread(graph.graph.reset)
                self.spent.append(graph.graph)
            else:
                self.on_some_thread(lambda: setattr(graph, "graph", None))

    def copy(self, graph, target):
        source = self.random.choice([buffer for buffer in self.live() if buffer is not target])
        for end in ENDS:
            target.tensor[end].copy_(source.tensor[end]).add_(1)
        graph.copies.append((source, target))

    def capture(self):
        shares = self.graphs and self.random.random() < 0.3
        pool = self.random.choice(self.graphs).pool if shares else torch.cuda.graph_pool_handle()
        graph, stream = Graph(torch.cuda.CUDAGraph(), pool), self.random.choice(self.streams)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            self.copy(graph, self.allocate(pool))
            for draw in [self.random.random() for _ in range(self.random.randrange(6))]:
                if draw < 0.4:
                    self.copy(graph, self.allocate(pool))
                elif draw < 0.55 and len(self.live()) > 1:
                    self.copy(graph, self.random.choice(self.live()))
                else:
                    self.free() if draw < 0.9 else self.evict()
            graph.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.graphs.append(graph)
        self.replay(graph)

    def replay(self, graph):
        if all(buffer.is_mapped for pair in graph.copies for buffer in pair):
            graph.graph.replay()
            for source, target in graph.copies:
                self.note_write(target, source.is_known)

    def replay_and_look(self):
        for graph in self.random.sample(self.graphs, len(self.graphs)):
            self.replay(graph)
        known = [buffer.tensor for buffer in self.live() if buffer.is_known]
        self.seen.append([tensor[end].tolist() for tensor in known for end in ENDS])
        self.seen.append(torch.cuda.memory_stats()["allocation.all.current"])

    def replay_one_that_was_reset(self):
        if self.spent:
            try:
                self.random.choice(self.spent).replay()
            except RuntimeError as error:
                self.seen.append(str(error).splitlines()[0])

    def empty_the_cache(self):
        if not IS_EXPANDABLE:
            torch.cuda.empty_cache()
            pools = {graph.pool for graph in self.graphs}
            for buffer in self.buffers:
                buffer.is_mapped &= buffer.tensor is not None or buffer.pool in pools

    def run(self):
        steps = {self.capture: 8, self.free: 10, self.evict: 6, self.replay_and_look: 8}
        steps |= {self.fill: 2, self.replay_one_that_was_reset: 1, self.empty_the_cache: 0.5}
        for step in self.random.choices(list(steps), list(steps.values()), k=STEPS):
            step()
        self.replay_and_look()

    def end(self):
        while self.graphs or self.live()[1:]:
            self.evict(), self.free()
        self.buffers.clear()


def main(programs, first_seed=0):
    streams, other_thread = [torch.cuda.Stream() for _ in range(2)], ThreadPoolExecutor(1)
    for seed in range(first_seed, first_seed + programs):
        program = Program(seed, streams, other_thread)
        try:
            program.run()
        except RuntimeError as error:
            program.seen.append(f"ended by {str(error).splitlines()[0]}")
        print(json.dumps({"seed": seed, "seen": program.seen}), flush=True)
        program.end()
        segments = torch.cuda.memory_snapshot()
        left = sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))
        print(json.dumps({"seed": seed, "left_in_pools": left}), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
