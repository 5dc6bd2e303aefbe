"""Runs a command so that it gets each signal once, and ends this process as the command ended."""

import os
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

# Signals for job control and a terminal's size go to the whole process group.
_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_WITNESS_SECONDS = 0.2


def _start_witness() -> "subprocess.Popen[bytes]":
    """A terminal, Slurm and systemd signal every process, and a second SIGINT or SIGTERM makes many
    jobs skip their checkpoint. This idle process dies of such a signal, which tells it from one
    that was sent to memwatch alone.
    """
    return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE)


def run_to_its_end(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Its exit status, or the negated number of the signal that ended it.

    The signals stay caught afterwards, so that a late one does not replace that status.
    """
    arrived, wake = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # What is ignored, as under nohup, stays so for the command to inherit.
    wanted = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    for number in (*wanted, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    witness = _start_witness()
    job = subprocess.Popen(command, env=environ, close_fds=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*wanted, signal.SIGCHLD])
    while job.poll() is None:
        if (received := os.read(arrived, 1)[0]) == signal.SIGCHLD:
            continue
        try:
            witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            job.send_signal(received)
        else:
            witness.communicate()
            witness = _start_witness()
    witness.communicate()
    return job.returncode


def exit_like(status: int) -> NoReturn:
    """A shell stops a script only if the command really died of SIGINT."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)  # which a container's first process survives
    raise SystemExit(128 - status if status < 0 else status)
