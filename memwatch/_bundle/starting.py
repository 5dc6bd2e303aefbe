"""Starts memwatch once torch is imported. attaching.py runs this before the package is imported."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from memwatch._imports import ImportWatcher


def follow_torch(make_watcher: "type[ImportWatcher]") -> "ModuleSpec | None":
    """Gives the spec for the import of torch that is under way, if one is."""
    if "torch" in sys.modules:
        _start()
        return None
    watcher = make_watcher("torch", _start)
    watcher.start()
    return watcher.find_spec("torch", None)


def _start() -> None:
    from contextlib import suppress
    from importlib.util import find_spec

    if "memwatch._hook" in sys.modules:  # the job has its own memwatch, or this is a command
        return
    try:
        origin = getattr(find_spec("memwatch"), "origin", None) or "its bundle"
        if not os.path.exists(os.path.dirname(origin) + "/_hook.py"):
            raise ImportError(f"{origin} is something else, or is gone")
        __import__("memwatch._hook")._hook.arm()
    except (ImportError, OSError, SyntaxError, EOFError, ValueError) as error:
        with suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"memwatch: Cannot load it: {error}. The job runs on unwatched.\n")
