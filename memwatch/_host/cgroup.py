"""Finds the cgroup whose memory limit would be the one to kill this process."""

import os
from contextlib import suppress
from pathlib import Path

_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")


def limiting_cgroup(proc: Path = Path("/proc/self")) -> str:
    """Its folder: the process's own or, as under Slurm, a parent with a lower limit. Else empty."""
    with suppress(OSError, ValueError):
        groups = [line.split(":", 2) for line in _lines(proc / "cgroup")]
        for mount in map(str.split, _lines(proc / "mountinfo")):
            root, top, kind, options = mount[3], Path(mount[4]), mount[-3], mount[-1].split(",")
            for _, controllers, path in groups:
                is_v1 = kind == "cgroup" and "memory" in {*options} & {*controllers.split(",")}
                if is_v1 or (kind == "cgroup2" and not controllers):
                    own = Path(os.path.normpath(top / os.path.relpath(path, root)))
                    folders = [f for f in (own, *own.parents, top) if f.is_relative_to(top)]
                    if limits := {f: n for f in folders if (n := _limit(f)) is not None}:
                        return str(min(limits, key=limits.__getitem__))
    return ""


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _limit(folder: Path) -> int | None:
    for name in _LIMIT_FILES:
        with suppress(OSError):
            text = (folder / name).read_text().strip()
            return min(int(text), 1 << 62) if text.isdecimal() else 1 << 62
    return None
