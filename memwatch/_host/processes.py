"""What /proc says of a process, to tell which record it wrote whatever its PID namespace."""

import os
import re
from pathlib import Path

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel fixes this number


def start_ticks(pid: int | str = "self") -> int:
    """When the process started, in clock ticks since boot, or 0 if that cannot be known."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return 0


def identify(pid: int) -> tuple[int, int] | None:
    """The `pid` and `start_ticks` that this process would put in its record."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None
    innermost = re.search(rb"^NSpid:.*\t(\d+)$", status, re.MULTILINE)
    return int(innermost[1]) if innermost else pid, start_ticks(pid)


def in_host_pid_namespace() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
