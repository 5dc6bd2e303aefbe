"""What this process inherited before Python changed it, and starting a command with just that."""

import ctypes
import os
import signal
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}
# Other parents, such as Python, sshd and uv, ignore SIGPIPE but restore it for their children.
_PASS_ON_IGNORED_SIGNALS = {"sh", "bash", "dash", "busybox", "ksh", "zsh", "tcsh", "systemd"}


def inherited_environment() -> dict[bytes, bytes]:
    """Not os.environ, to which Python adds LC_CTYPE in the C locale."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    environ: dict[bytes, bytes] = {}
    for name, equals, value in (entry.partition(b"=") for entry in entries):
        if equals:
            environ.setdefault(name, value)
    return environ


def inherited_ignored_signals() -> set[int]:
    """Python ignores SIGPIPE and SIGXFSZ before any code runs, and keeps no note of how they were.

    So those two are read from the parent, if it is a program that passes on its own dispositions.
    """
    ignored = {int(n) for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN}
    return ignored - (_IGNORED_BY_PYTHON - _ignored_signals_of_parent())


def _ignored_signals_of_parent() -> set[int]:
    parent = Path(f"/proc/{os.getppid()}")
    try:
        lines = (parent / "status").read_text(errors="replace").splitlines()
        status = dict(line.partition(":\t")[::2] for line in lines)
        program, mask = status["Name"], int(status["SigIgn"], 16)
    except (OSError, KeyError):
        return set()
    with suppress(OSError):  # a shell that runs a script has the script's name
        program = (parent / "exe").readlink().name
    if program not in _PASS_ON_IGNORED_SIGNALS:
        return set()
    return {number for number in signal.valid_signals() if mask >> (number - 1) & 1}


def set_signals(ignored: Collection[int], blocked: Iterable[int]) -> None:
    """For a forked child. Every other signal gets its default action."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def start_command(
    command: Sequence[str],
    environ: Mapping[bytes, bytes],
    ignored: Collection[int],
    blocked: Iterable[int],
) -> int:
    """Returns its PID, or raises OSError.

    It calls libc's execvpe, as `env` does, which gives a script with no shebang to /bin/sh.
    """
    execvpe = ctypes.CDLL(None, use_errno=True).execvpe
    arguments = _c_strings([os.fsencode(argument) for argument in command])
    variables = _c_strings([name + b"=" + value for name, value in environ.items()])
    reading, writing = os.pipe()  # closed by an exec that succeeds
    if (pid := os.fork()) == 0:
        try:
            set_signals(ignored, blocked)
            execvpe(arguments[0], arguments, variables)
            os.write(writing, bytes([ctypes.get_errno()]))
        finally:
            os._exit(126)
    os.close(writing)
    with open(reading, "rb") as pipe:
        failure = pipe.read()
    if failure:
        os.waitpid(pid, 0)
        raise OSError(failure[0], os.strerror(failure[0]))
    return pid


def _c_strings(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)


def release_descriptors(but_for: Path | None) -> None:
    """Leaves the command as the only holder of what it inherited, so that closing a pipe or a lock
    has its effect. This process keeps stderr, and any descriptor of the file `but_for`.
    """
    with suppress(OSError), open(os.devnull, "r+b", buffering=0) as null:
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {2}:
            with suppress(OSError):  # the listing's own descriptor is closed by now
                is_kept = but_for and but_for.exists() and but_for.samefile(f"/dev/fd/{descriptor}")
                if os.get_inheritable(descriptor) and not is_kept:
                    os.dup2(null.fileno(), descriptor)
