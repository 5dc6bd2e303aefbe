"""Runs a command so that it gets each signal once, and ends this process as the command ended."""

import os
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from memwatch._cli import inheriting

# All that would end this process. Those for job control and a terminal's size go to the whole
# process group.
_PASSED_ON = signal.valid_signals() - {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGCHLD,
    signal.SIGCONT,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
    signal.SIGURG,
    signal.SIGWINCH,
}
_WITNESS_SECONDS = 0.2


def _start_witness() -> "subprocess.Popen[bytes]":
    """A terminal, Slurm and systemd signal every process, and a second SIGINT or SIGTERM makes many
    jobs skip their checkpoint. This idle process dies of such a signal, which tells it from one
    that was sent to memwatch alone.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", "ulimit -c 0; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: inheriting.set_signals(ignored=(), blocked=()),
    )


def run_to_its_end(
    command: Sequence[str], environ: Mapping[bytes, bytes], output: Path | None
) -> int:
    """Its exit status, or the negated number of the signal that ended it.

    `output` is a file that this process will write afterwards, and may be such as /dev/stdout.
    The signals stay blocked afterwards, so that a late one does not replace the status.
    """
    ignored, awaited = inheriting.inherited_ignored_signals(), {*_PASSED_ON, signal.SIGCHLD}
    # A blocked signal is queued even if it is ignored here. The command may have a handler for it.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the kernel would discard the status
    witness = _start_witness()
    pid = inheriting.start_command(command, environ, ignored, blocked)
    inheriting.release_descriptors(but_for=output)
    while (ended := os.waitpid(pid, os.WNOHANG))[0] == 0:
        if (received := signal.sigwait(awaited)) == signal.SIGCHLD:
            continue
        try:
            witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(PermissionError):  # the command has become another user
                os.kill(pid, received)
        else:
            witness.communicate()
            witness = _start_witness()
    witness.communicate()
    return os.waitstatus_to_exitcode(ended[1])


def exit_like(status: int) -> NoReturn:
    """A shell stops a script only if the command really died of SIGINT."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)  # which a container's first process survives
    raise SystemExit(128 - status if status < 0 else status)
