"""How long `memwatch report` takes on a lasting folder, and how large it grows. Needs no torch.

    python benchmarks/report.py [RECORDS [RUNS]]

Each record is of a rank that saw 8 GPUs and used one for over a day, so both rings are full. Jobs
have 8 ranks, of which one is heavier. One job in 10 ran out of memory, one in 20 leaked, and one in
5 was killed. Each process has a profile of 2,000 sites, as a link to one of two files. The folder
takes 1 GiB in TMPDIR, and is read from the page cache.
"""

import json
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

from comparison import clean_environment
from scrape import sealed, section

from memwatch._record import layout, oom
from memwatch._record.history import SERIES_BYTES
from memwatch._record.profile import KINDS
from memwatch._record.statistics import STATISTIC_NAMES

MiB, GiB = 1 << 20, 1 << 30
RANKS, SITES = 8, 2000
END = int(time.time()) // 60 * 60 - 3600
DEVICES = [layout.Device(f"cuda:{n}", f"GPU-{n:036}", 80 * GiB) for n in range(RANKS)]
SAMPLE_REPORT = Path(__file__).parents[1] / "tests/postmortem/version-1.oom"


@cache
def series(end: int, rise_bytes_per_second: int) -> bytes:
    """Noisy, and wrapped round as a ring is after a day."""
    samples = []
    for step, count in ((1, 900), (60, 1500)):
        times = [end - step * n for n in reversed(range(count))]
        for at in times[count // 3 :] + times[: count // 3]:
            floor = 20 * GiB + rise_bytes_per_second * (at - end) + random.randrange(64 * MiB)
            samples.append(sealed(struct.pack("<I4q", at, floor, floor + 9 * GiB, 40 * GiB, 0)))
    return b"".join(samples)


def profile(extra_bytes: int) -> str:
    """Stacks are 30 frames deep, and share the outer 25."""
    texts = ["", "forward", *(f"/srv/model/layers_{n}.py" for n in range(40))]
    texts += [f"model.layers.{n // 20}.block_{n % 20}" for n in range(SITES // 2)]
    frames = [[2 + n % 40, 10 + n, 1, n % 3 > 0] for n in range(400)]
    stacks = [[n - 1, n] for n in range(25)]
    sites = []
    for site in range(SITES):
        stacks += [[len(stacks) + n - 1 if n else 24, 25 + (site + n) % 375] for n in range(5)]
        sites.append([len(stacks) - 1, 42 + site // 2, 1, site % len(KINDS), site])
    rows = [[site, 14 * MiB + extra_bytes * (site == 7), 3] for site in range(SITES)]
    when = {"unix_ns": END * 10**9, "step": 9, "site": 7, "batch": [9 * GiB, 20 * GiB]}
    views = [
        {"device": "cuda:0", "name": name, **when, "rows": rows}
        for name in ("now", "peak", "allocated")
    ]
    tables = {"texts": texts, "frames": [[*map(int, row)] for row in frames], "stacks": stacks}
    content = {"format": "memwatch-profile", "version": 1, "finished_steps": 9, **tables}
    return json.dumps({**content, "sites": sites, "views": views}, separators=(",", ":"))


def write_folder(folder: Path, count: int) -> None:
    for name, extra_bytes in (("usual", 0), ("heavy", 4 * GiB)):
        (folder / name).write_text(profile(extra_bytes))
    report = oom.read_report(SAMPLE_REPORT)
    report = replace(report, curve=[[END - 600 + n, GiB, 2 * GiB, 3 * GiB] for n in range(600)])
    lines = [f"modeling_llama.py:{300 + n}".encode() for n in range(11)]
    summary = section([*map(str.encode, KINDS), *lines], 0, len(KINDS))
    for number in range(count):
        job, rank = divmod(number, RANKS)
        end, is_heavy, has_oom = END - 3600 * (job % 100), rank == 3, job % 10 == 1 and rank == 3
        uid, names = os.urandom(6).hex(), (f"node-{job % 64}", "trainer", "train.py", str(job))
        process = layout.Process(uid, 1000 + number, *names, str(rank), "2", 1, end - 100_000)
        own = dict.fromkeys(STATISTIC_NAMES, 0) | {"limit_bytes": -1, "ooms": int(has_oom)}
        own |= {"allocated_bytes": 20 * GiB, "reserved_bytes": 40 * GiB}
        own |= dict.fromkeys(("peak_allocated_bytes", "committed_bytes"), (29 + 4 * is_heavy) * GiB)
        figures = [*own.values(), *[0] * len(own) * (RANKS - 1)]
        flags = 8 | 16 | 4 * (job % 5 > 0)  # a copy, with a summary, and exited
        frame = sealed(struct.pack(f"<Iq{len(figures)}q", flags, end * 10**9, *figures))
        head = layout.encode_head(process, DEVICES) + frame
        with open(path := folder / f"{uid}.record", "wb") as file:
            file.write(head)
            file.seek(offset := layout.history_offset(head)[0])
            file.write(series(end, 0) + series(end, 100_000 * (job % 20 == 2)))
            file.seek(offset + (1 + RANKS) * SERIES_BYTES)
            file.write(summary)
        os.utime(path, (end, end))
        os.link(folder / ("heavy" if is_heavy else "usual"), path.with_suffix(".profile"))
        if has_oom:
            own_report = replace(report, process=process, unix_seconds=end)
            (folder / f"{uid}-0-1.oom").write_bytes(oom.encode(own_report))


def measure(*arguments: object) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and the peak of resident MiB."""
    command = [sys.executable, "-m", "memwatch", "report", *map(str, arguments)]
    started = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=clean_environment())
    _, child.returncode, usage = os.wait4(child.pid, 0)
    assert child.returncode == 0, command
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    runs = int(sys.argv[2]) if sys.argv[2:] else 3
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), count)
        forms = {"text": (), "--json": ("--json",), "--html": ("--html", f"{folder}/report.html")}
        for name, options in {**forms, "--job": ("--job", 1)}.items():
            seconds, cpu, mib = zip(
                *(measure("--dir", folder, *options) for _ in range(runs)), strict=True
            )
            print(
                f"{name:<8}{median(seconds):5.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
                f"{median(cpu):6.1f} s of CPU{max(mib):6.0f} MiB"
            )
