"""How long a scrape takes, and how large the exporter grows. Needs no GPU and no torch.

The records are written here and held locked, each that of a process which sees 8 GPUs and uses one.
Times run from the request to the last byte, in gzipped OpenMetrics as Prometheus asks. With a GPU,
they include NVML's time.
"""

import os
import random
import re
import resource
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
import zlib
from contextlib import ExitStack
from operator import truediv
from pathlib import Path

from comparison import clean_environment, median_with_interval

from memwatch._record import folder, layout
from memwatch._record.profile import KINDS
from memwatch._record.statistics import STATISTIC_NAMES

HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
}


def sealed(part: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(part)) + part


def section(names: list[bytes], position: int, kinds: int = 0) -> bytes:
    """The first `kinds` names are a summary's kinds, and the rest its lines, or else modules."""
    entries = b"".join(
        struct.pack("<qHBB", 1 << 30, position, number >= kinds, len(name)) + name
        for number, name in enumerate(names)
    )
    return sealed(struct.pack("<I", len(entries)) + entries)


def write_records(stack: ExitStack, count: int, modules: int = 0) -> Path:
    records = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    devices = [layout.Device(f"cuda:{n}", f"GPU-{os.urandom(18).hex()}") for n in range(8)]
    for rank in range(count):
        uid = os.urandom(6).hex()
        process = layout.Process(
            uid, rank, "node-17", "trainer", "train.py", "4711", str(rank), "2"
        )
        figures = [
            random.randrange(1 << 36) * (n == rank % 8) for n in range(8) for _ in STATISTIC_NAMES
        ]
        frame = struct.pack(f"<Iq{len(figures)}q", 2 | 16, time.time_ns(), *figures)
        names = [f"model.layers.{n:02}.self_attn.q_proj".encode() for n in range(modules)]
        head = layout.encode_head(process, devices) + sealed(frame) + section(names, rank % 8)
        head = head.ljust(layout.decode(head).summary_offset, b"\0")
        lines = [f"modeling_llama.py:{300 + n}".encode() for n in range(11)]
        head += section([*map(str.encode, KINDS), *lines], rank % 8, len(KINDS))
        folder.create_record(
            records, uid, head, os.fstat, lambda file: stack.callback(os.close, os.dup(file))
        )
    return records


class Exporter:
    def __init__(self, stack: ExitStack, *arguments: object) -> None:
        command = [sys.executable, *map(str, arguments)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment())
        stack.callback(self._process.kill)
        assert self._process.stdout is not None
        url = self._process.stdout.readline().decode().split()[-1]
        self._request = urllib.request.Request(url, headers=HEADERS)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape_ms(self) -> float:
        started = time.perf_counter()
        self._opener.open(self._request).read()
        return (time.perf_counter() - started) * 1e3

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def spread(values: list[float], unit: str) -> str:
    return "{1:.2f}{0} ({2:.2f} to {3:.2f})".format(unit, *median_with_interval(values))


if __name__ == "__main__":
    turns = int(sys.argv[1]) if sys.argv[1:] else 60
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        few, many = write_records(stack, 64), write_records(stack, 640)
        serve = "-m", "memwatch", "serve", "--port", 0, "--dir"
        exporters = {
            "64 processes": Exporter(stack, *serve, few),
            "640 processes": Exporter(stack, *serve, many),
            "64, modules": Exporter(stack, *serve, write_records(stack, 64, modules=21)),
            "640, modules": Exporter(stack, *serve, write_records(stack, 640, modules=21)),
        }
        times: dict[str, list[float]] = {name: [] for name in exporters}
        for _ in range(turns):
            for name in random.sample(list(exporters), len(exporters)):
                times[name].append(exporters[name].scrape_ms())
        for name, own in times.items():
            ratio = spread(list(map(truediv, own, times["64 processes"])), "x")
            print(
                f"{name:<15}{spread(own, ' ms'):<32}{ratio:<26}{exporters[name].peak_mib():.1f} MiB"
            )
