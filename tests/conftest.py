import compileall
import gc
import os
import shlex
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

import memwatch
from memwatch._builds import cache
from memwatch._settings import Settings
from memwatch._shim import sources
from tests import ascend, forks, stand_in
from tests.job_server import INSIDE, JobServer

pytest.register_assert_rewrite("tests.support")

STAND_IN = pytest.param("cuda:0", id="stand_in", marks=pytest.mark.stand_in)
SECOND_STAND_IN = pytest.param("cuda:1", id="stand_in_1", marks=pytest.mark.stand_in)
GPU = pytest.param("cuda:0", id="gpu", marks=pytest.mark.gpu)
MALLOC_ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}

_servers = {}


def _keep_bytecode():
    """Or each of a thousand processes compiles memwatch, the tests and pytest's plugins anew."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Beforehand, since a job under a limit on file size would leave a file that is cut short.
    compileall.compile_dir(Path(memwatch.__file__).parent, quiet=1)


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="run as if every test were marked fresh")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests spend their time waiting for a job."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_sessionstart():
    if INSIDE in os.environ:
        return
    # The tests choose their own settings, and torch's.
    for name in list(os.environ):
        if (
            name.startswith(("MEMWATCH", "PYTORCH_", "SLURM_", "KUBERNETES_", "RAY_"))
            or name == "RANK"
        ):
            del os.environ[name]
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads spin, on cores that other tests need
    _keep_bytecode()
    from memwatch._shim.library import load_library

    load_library(Settings())  # built once, before any test waits for it


def pytest_collection_finish():
    """Or every collection would walk all of pytest's objects, and each job's fork copy them."""
    gc.freeze()


def _close_job_servers():
    while _servers:
        _servers.popitem()[1].close()


def pytest_sessionfinish():
    _close_job_servers()
    forks.close_servers()


def pytest_itemcollected(item):
    if {"python", "pytester"} & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def _backend_variables(node):
    if node.get_closest_marker("ascend"):
        return ascend.environment()
    chosen = MALLOC_ASYNC if node.get_closest_marker("malloc_async") else {}
    if node.get_closest_marker("stand_in"):
        return stand_in.environment() | chosen
    return chosen if node.get_closest_marker("gpu") else {"MEMWATCH_DEVICES": "cpu"}


def is_fresh(node):
    return node.config.option.fresh or node.get_closest_marker("fresh") is not None


def preloaded_modules(node):
    return tuple(sorted({name for mark in node.iter_markers("preload") for name in mark.args}))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    markers = list(pyfuncitem.iter_markers("job"))
    if not markers or INSIDE in os.environ:
        return None
    variables = dict(_backend_variables(pyfuncitem))
    for marker in reversed(markers):
        variables |= marker.kwargs
    preload = preloaded_modules(pyfuncitem)
    key = pyfuncitem.path, frozenset(variables.items()), preload
    if any(path != pyfuncitem.path for path, *_ in _servers):
        _close_job_servers()
    if key not in _servers:
        folder = pyfuncitem.funcargs["tmp_path_factory"].mktemp("jobs")
        environment = {**os.environ, "MEMWATCH_DIR": str(folder / "records"), **variables}
        _servers[key] = JobServer(pyfuncitem.path, environment, folder, preload)
    status, output = _servers[key].run(pyfuncitem.nodeid)
    if status != 0 or "1 passed" not in output or "memwatch: " in output:
        pytest.fail(f"The job ended with status {status}:\n{output}", pytrace=False)
    return True


@pytest.fixture(autouse=True)
def _folders_for_job_servers(tmp_path_factory):
    """Puts tmp_path_factory among every test's arguments."""


@pytest.fixture(params=["cpu", STAND_IN, GPU])
def device(request):
    return request.param


@pytest.fixture(params=[STAND_IN, GPU])
def cuda(request):
    return request.param


@pytest.fixture(params=[STAND_IN, SECOND_STAND_IN, GPU])
def each_gpu(request):
    """The current device, which is in turn each of the stand-in's and the first real one."""
    if INSIDE in os.environ:
        import torch

        torch.cuda.set_device(request.param)
    return request.param


@pytest.fixture
def records(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def real_build():
    return cache.find_library(Settings(), sources.library_name())


@pytest.fixture
def quick_compiler(tmp_path, real_build):
    """Makes a compiler that runs some shell, and then copies the real build."""

    def make(script=""):
        path = tmp_path / "compiler"
        path.write_text(f"#!/bin/sh\n{script}\ncp {shlex.quote(str(real_build))} shim.so\n")
        path.chmod(0o755)
        return path

    return make


class Python:
    """Starts programs on the test's backend, with records in a folder of the test's.

    A program for this Python runs in a fork that has torch loaded, unless the test is `fresh`.
    """

    def __init__(self, environment, folder, is_fresh, preload):
        self._is_fresh = is_fresh
        self._preload = preload
        self._environment = environment
        self._folder = folder
        self.started = []

    def start(self, *arguments, executable=sys.executable, **variables):
        """A variable given as None is unset."""
        environment = {**self._environment, **variables}
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        arguments = [*map(str, arguments)]
        if executable == sys.executable and not self._is_fresh and forks.can_stand_for(arguments):
            process = forks.Fork(arguments, environment, self._folder, self._preload)
        else:
            process = subprocess.Popen(
                [executable, *arguments],
                env=environment,
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        self.started.append(process)
        return process

    def strays(self):
        """The PIDs of all that was started for this test, at whatever remove."""
        mark = f"STARTED_FOR={self._folder}\0".encode()
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in path.read_bytes():
                    yield int(path.parent.name)

    def start_code(self, code, **variables):
        return self.start("-c", textwrap.dedent(code), **variables)

    def run_ranks(self, *arguments, **variables):
        """Two, with torchrun's variables. torchrun itself would import torch three times."""
        from tests.support import free_port

        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **variables}
        group |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
        ranks = [self.start(*arguments, RANK=n, LOCAL_RANK=n, **group) for n in (0, 1)]
        return [*map(self.finish, ranks)]

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=240)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def run(self, *arguments, status=0, **variables):
        return self.finish(self.start(*arguments, **variables), status)

    def run_code(self, code, status=0, **variables):
        return self.finish(self.start_code(code, **variables), status)


@pytest.fixture
def python(request, tmp_path, records):
    environment = {
        **os.environ,
        **_backend_variables(request.node),
        "MEMWATCH_DIR": str(records),
        "COLUMNS": "300",
        "STARTED_FOR": str(tmp_path),
    }
    if request.node.get_closest_marker("stand_in"):
        (tmp_path / "board").mkdir()
        environment["STAND_IN_BOARD"] = str(tmp_path / "board")
    launcher = Python(
        environment, tmp_path, is_fresh(request.node), preloaded_modules(request.node)
    )
    yield launcher
    for process in launcher.started:
        process.kill()
    for pid in launcher.strays():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for process in launcher.started:
        with suppress(BrokenPipeError), process:
            pass
