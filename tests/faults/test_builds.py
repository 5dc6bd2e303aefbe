"""The first-use build, when it is crowded, killed, damaged, outdated or exposed."""

import shutil
import signal
import tracemalloc

import pytest
from filelock import FileLock

from memwatch._builds import cache
from memwatch._record.reader import read_folder
from memwatch._settings import Settings
from memwatch._shim import library
from tests.faults.victim import job, warning_of
from tests.support import eventually

NO_COMPILER = {"PATH": "/nowhere", "CXX": None}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "cache").mkdir(mode=0o755)
    return folder


@pytest.fixture
def run(python, folder):
    def run(code=job(), **variables):  # noqa: B008
        variables = {"MEMWATCH": 1, "MEMWATCH_CACHE_DIR": folder, **variables}
        return warning_of(python.run_code(code, **variables))

    return run


def test_16_processes_compile_once(run, quick_compiler, tmp_path, records):
    forks = """
        import os, memwatch
        children = []
        for _ in range(16):
            if (pid := os.fork()) == 0:
                os._exit(not memwatch.enable() or len(small_job.result("cpu")) != 64)
            children.append(pid)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 16
    """
    compiler = quick_compiler(f"echo >> {tmp_path}/runs; sleep 3")
    assert run(job(between=forks), MEMWATCH=None, CXX=compiler) == ""
    assert (tmp_path / "runs").read_text() == "\n"
    assert len(read_folder(records).entries) == 16


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_job_killed_in_mid_build_holds_up_no_other(
    python, run, quick_compiler, folder, tmp_path, real_build, how
):
    stuck = quick_compiler(f"echo half > shim.so; echo $$ > {tmp_path}/pid; exec sleep 600")
    variables = {"MEMWATCH_CACHE_DIR": folder, "CXX": stuck, "TMPDIR": tmp_path}
    first = python.start_code(job(), MEMWATCH=1, **variables)
    eventually(lambda: (tmp_path / "pid").exists(), seconds=120)
    first.send_signal(how)
    assert first.wait(60) == -how
    assert not list(folder.glob("*.so"))
    with FileLock((folder / real_build.name).with_suffix(".lock"), timeout=0):
        pass  # though the compiler may live on
    assert run(CXX=quick_compiler()) == ""


def test_a_compiler_killed_halfway(run, quick_compiler, folder):
    assert "did not compile" in run(CXX=quick_compiler("echo half > shim.so; kill -9 $$"))
    assert not list(folder.glob("*.so"))
    assert run(CXX=quick_compiler()) == ""


def test_a_damaged_library_is_built_again_or_done_without(run, quick_compiler, folder, real_build):
    damaged = folder / real_build.name
    damaged.write_bytes(real_build.read_bytes()[:20_000])
    assert "No C++ compiler" in run(**NO_COMPILER)
    assert run(CXX=quick_compiler()) == ""
    assert cache.is_loadable(damaged)


def test_checking_a_library_finds_any_change_and_holds_little_of_it(tmp_path):
    path, sealed = tmp_path / "shim.so", cache.seal(bytes(5_000_000))
    path.write_bytes(sealed)
    path.chmod(0o644)
    tracemalloc.start()
    try:
        assert cache.is_loadable(path)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    for damaged in (sealed[:-33] + b"1" + sealed[-32:], sealed + b"1", cache.seal(b""), b""):
        path.write_bytes(damaged)
        assert not cache.is_loadable(path)


def test_an_intact_library_that_does_not_load(run, folder, real_build):
    (folder / real_build.name).write_bytes(cache.seal(b"built for another system"))
    assert "memwatch build --force" in run()


def test_after_a_torch_upgrade_the_old_build_is_not_loaded(run, quick_compiler, folder, real_build):
    shutil.copy(real_build, folder)
    upgraded = job(before="import torch, memwatch; torch.__version__ += '1'; memwatch.enable()")
    assert "No C++ compiler" in run(upgraded, MEMWATCH=None, **NO_COMPILER)
    assert run(upgraded, MEMWATCH=None, CXX=quick_compiler()) == ""
    assert len(list(folder.glob("*.so"))) == 2


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(run, folder, real_build, mode):
    shutil.copy(real_build, folder)
    folder.chmod(mode)
    unloaded = "assert 'shim-torch' not in open('/proc/self/maps').read()"
    assert "other users can write to it" in run(job(between=unloaded))


def test_a_folder_that_is_swapped_after_its_check_gives_nothing_away(
    folder, tmp_path, real_build, monkeypatch
):
    """Whoever can write to a folder above the cache can do that."""
    shutil.copy(real_build, folder)
    tmp_path.chmod(0o777)

    def swap_then_read(path):
        folder.rename(tmp_path / "aside")
        folder.mkdir()
        (folder / real_build.name).write_text("planted")
        return path.read_bytes()

    monkeypatch.setattr(library, "_load", swap_then_read)
    assert library.load_library(Settings(cache_dir=folder)) == real_build.read_bytes()


def test_a_cache_below_an_open_folder_still_works(run, folder, tmp_path, real_build):
    """As on a Kubernetes emptyDir."""
    shutil.copy(real_build, folder)
    tmp_path.chmod(0o777)
    assert run(**NO_COMPILER) == ""
