"""The two ways in which memwatch reports a fault: an exception, or one line on stderr."""

import os
import sys

_PATIENCE_SECONDS = 1
_already_said: set[str] = set()


class MemwatchError(RuntimeError):
    """memwatch cannot give a true answer. The message names the cause and the cure."""

    __module__ = "memwatch"


def raise_if_the_jobs(error: BaseException | None) -> None:
    """A signal handler or a debugger can raise in the middle of any code on the job's thread.

    Its frame is in the traceback, and has been handed the frame that it interrupted.
    """
    import signal

    installed = [getattr(signal.getsignal(n), "__code__", None) for n in range(1, signal.NSIG)]
    while error is not None:
        entry = error.__traceback__
        while entry is not None and entry.tb_next is not None:
            interrupted, entry = entry.tb_frame, entry.tb_next
            code, values = entry.tb_frame.f_code, entry.tb_frame.f_locals
            given = [*map(values.get, code.co_varnames[: code.co_argcount + 1])]
            given += given[-1] if given and type(given[-1]) is tuple else ()  # *args
            if code in installed or id(interrupted) in map(id, given):
                raise error
        error = None if error.__cause__ is error else error.__cause__


def describe(error: BaseException) -> str:
    """The message of a foreseen fault; for any other, its type as well.

    Every guard that lets the job run on comes here, so this raises again what is no fault at all.
    """
    raise_if_the_jobs(error)
    if isinstance(error, MemwatchError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {error}."


def warn(message: str) -> None:
    """Print one line on stderr, once a process.

    The warnings module is no use here: a job that turns warnings into errors would die of it.
    """
    if message in _already_said:
        return
    _already_said.add(message)
    say(f"memwatch: {' '.join(message.splitlines())}\n")


def say(text: str) -> None:
    """Write to stderr, which may be closed, full, None or anything else that the job put there."""
    try:
        stream = sys.stderr
        is_replaced = stream is not sys.__stderr__
        if is_replaced or stream.fileno() != 2:
            stream.write(text)
            stream.flush()
        # A stderr is inherited. What is not is a file that the job opened after closing its stderr.
        elif os.get_inheritable(2):
            from memwatch._threads import within

            # Past the stream's buffer, where a line that failed would change the exit status; and
            # on a thread, which takes no SIGPIPE.
            data = text.encode(stream.encoding, "backslashreplace")
            within(lambda: os.write(2, data), _PATIENCE_SECONDS)
    except Exception as error:
        raise_if_the_jobs(error)


def warn_unwatched(cause: BaseException) -> None:
    warn(f"{describe(cause)} The job runs on unwatched.")
