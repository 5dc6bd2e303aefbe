"""A process that has imported torch, and forks in place of each `python ...` that a test runs.

A fork takes the arguments, variables, folder and pipes of the command that it stands for. torch is
hidden from the fork until its script imports torch, so memwatch's own hook starts memwatch at the
same line as in a new interpreter. tests/forks.py is the client.

This file is run as a script, and imports nothing of memwatch or of the tests.
"""

import builtins
import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

MARK = "STARTED_FOR"
MARK_BYTES = 4096
HOOK = Path(__file__).parents[1] / "memwatch.pth"
LIBC = ctypes.CDLL(None)


class HiddenTorch:
    """Takes torch's modules out of sys.modules, and is the finder and loader that returns them."""

    def __init__(self):
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._spec = self._modules["torch"].__spec__

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = ModuleSpec(name, self, origin=self._spec.origin)
        spec.submodule_search_locations = self._spec.submodule_search_locations
        return spec

    def create_module(self, spec):
        return self._modules["torch"]

    def exec_module(self, module):
        module.__spec__ = self._spec
        sys.modules.update(self._modules)
        sys.meta_path.remove(self)


def import_once(names):
    """Returns the variables that the modules set as they were imported."""
    earlier = set(os.environ)
    gc.disable()  # all that is imported stays
    for name in ("torch", *names):
        importlib.import_module(name)
    gc.freeze()  # or every fork would walk, and so copy, all of torch's objects
    gc.enable()
    return {name: value for name, value in os.environ.items() if name not in earlier}


def serve(connection):
    """Returns only in a fork, with the command that the fork is to run."""
    connection.send(b"ready")
    while True:
        message, pipes, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        if not message:
            os._exit(0)
        # The fork in between ends at once, so that the client can adopt its child.
        reading, writing = os.pipe()
        if (between := os.fork()) == 0:
            if pid := os.fork():
                os.write(writing, str(pid).encode())
                os._exit(0)
            for number, pipe in enumerate(pipes):
                os.dup2(pipe, number)
            for descriptor in (*pipes, reading, writing, connection.detach()):
                os.close(descriptor)
            return json.loads(message)
        for descriptor in (*pipes, writing):
            os.close(descriptor)
        os.waitpid(between, 0)
        connection.send(os.read(reading, 32) or b"0")
        os.close(reading)


def set_environment(variables):
    # /proc/PID/environ shows the memory that the server's variables began in. The mark is written
    # there too, since that is where the `python` fixture looks for processes that a test left.
    LIBC.getenv.restype = ctypes.c_void_p
    mark = os.fsencode(variables.get(MARK, ""))[: MARK_BYTES - 1] + b"\0"
    ctypes.memmove(LIBC.getenv(MARK.encode()), mark, len(mark))
    os.environ.clear()
    os.environ.update(variables)


def skip_torchs_teardown():
    """Unregistering torch's operators at exit takes twice as long as a typical test.

    Python still shuts down, and the C++ objects that the job made are still destroyed, since exit
    handlers run newest first.
    """
    LIBC.on_exit(LIBC._exit, None)
    LIBC["__cxa_atexit"](LIBC.fflush, None, None)


def start_like_python(arguments):
    """Does what Python does before it runs a program. Returns the program's code and globals."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    main.__builtins__ = builtins
    sys.orig_argv = [sys.executable, *arguments]
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [os.path.abspath(folder) for folder in folders if folder]
    sys.meta_path.insert(0, HiddenTorch())
    exec(HOOK.read_text(), {})

    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        sys.path.insert(0, os.getcwd())
        return None, vars(main)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        return compile(arguments[1], "<string>", "exec"), vars(main)
    sys.argv = [*arguments]
    path = main.__file__ = os.path.abspath(arguments[0])
    main.__loader__ = SourceFileLoader("__main__", path)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return compile(Path(path).read_bytes(), path, "exec"), vars(main)


if __name__ == "__main__":
    if sys.path[0] == str(Path(__file__).resolve().parent):
        del sys.path[0]
    set_by_imports = import_once(sys.argv[2:])
    command = serve(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(command["folder"])
    set_environment(set_by_imports | command["variables"])
    skip_torchs_teardown()
    code, names = start_like_python(command["arguments"])
    # At the top level and in no `try`, so that the interpreter itself deals with how the job ends.
    if code is None:
        runpy._run_module_as_main(command["arguments"][1])
    else:
        exec(code, names)
