"""The first-use build and its cache."""

import os
import shlex
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from memwatch import MemwatchError
from memwatch._builds import cache, recipe
from memwatch._settings import Settings
from memwatch._shim import build, sources
from tests.support import MiB, warnings_in

COUNT = """
import torch, memwatch
kept = torch.empty(1 << 20, dtype=torch.uint8)
print(memwatch.snapshot("cpu").allocated_bytes)
"""


@pytest.fixture
def settings(tmp_path):
    return Settings(cache_dir=tmp_path / "cache")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets CXX to a shell script, and gives a function that says how often that has run."""

    def install(script):
        path, runs = tmp_path / "my compiler", tmp_path / "runs"
        path.write_text(f"#!/bin/sh\necho >> {shlex.quote(str(runs))}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CXX", str(path))
        return lambda: len(runs.read_text())

    return install


@pytest.fixture
def cached(settings, real_build):
    """A copy of the real build, in the test's own cache."""
    settings.cache_dir.mkdir(mode=0o755)
    return shutil.copy(real_build, settings.cache_dir / real_build.name)


def build_at_once(settings, count=8):
    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(build.build_library, settings) for _ in range(count)]


def test_ranks_that_start_together_compile_once_and_all_count(
    python, settings, compiler, real_build
):
    runs = compiler(f"sleep 3; cp {shlex.quote(str(real_build))} shim.so")
    variables = {"MEMWATCH": 1, "MEMWATCH_CACHE_DIR": settings.cache_dir, "CXX": os.environ["CXX"]}
    for job in [python.start_code(COUNT, **variables) for _ in range(3)]:
        done = python.finish(job)
        assert (int(done.stdout), done.stderr) == (MiB, "")
    assert runs() == 1


def test_a_person_at_a_terminal_is_told_of_the_wait(python, settings, quick_compiler):
    code = "import os; controller, terminal = os.openpty(); os.dup2(terminal, 2)\n"
    code += "import memwatch; memwatch.enable(); os.write(2, b'enabled\\n')\n"
    code += "print(open(controller).readline())"
    variables = {"MEMWATCH_CACHE_DIR": settings.cache_dir, "CXX": quick_compiler()}
    assert "Compiling the shim" in python.run_code(code, **variables).stdout
    assert python.run_code(code, **variables).stdout.strip() == "enabled"


def test_ranks_that_start_together_fail_once_and_a_later_one_tries_again(settings, compiler):
    runs = compiler("sleep 2; echo 'shim.cpp:1:1: error: no such thing'; exit 1")
    for outcome in build_at_once(settings, 4):
        with pytest.raises(MemwatchError, match=r"did not compile \(no such thing\).*\.log"):
            outcome.result()
    assert runs() == 1
    compiler("echo built > shim.so")
    assert cache.is_loadable(build.build_library(settings))
    assert not list(settings.cache_dir.glob("*.log"))


def test_a_lock_that_is_never_released_does_not_stop_the_build(settings, compiler, monkeypatch):
    compiler("echo built > shim.so")
    monkeypatch.setattr(build, "_LOCK_TIMEOUT_SECONDS", 0.1)
    lock = (cache.writable_folder(settings) / sources.library_name()).with_suffix(".lock")
    with build.filelock.FileLock(lock):
        assert cache.is_loadable(build_at_once(settings, 1)[0].result())


def test_a_compiler_that_makes_nothing_publishes_nothing(settings, compiler):
    compiler("exit 0")
    with pytest.raises(MemwatchError, match="the compiler said nothing"):
        build.build_library(settings)
    assert not list(settings.cache_dir.glob("*.so"))


@pytest.mark.parametrize("umask", [0o077, 0o000])
def test_a_build_is_readable_by_all_and_writable_by_its_owner(settings, compiler, umask):
    compiler("echo built > shim.so")
    previous = os.umask(umask)
    try:
        path = build.build_library(settings)
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o644, 0o755]


@pytest.mark.parametrize("damage", ["cut", "emptied", "changed", "open file", "open folder"])
def test_a_damaged_or_exposed_library_is_never_loaded(settings, cached, damage):
    assert cache.find_library(settings, cached.name) == cached
    content = cached.read_bytes()
    {
        "cut": lambda: cached.write_bytes(content[:5000]),
        "emptied": lambda: cached.write_bytes(b""),
        "changed": lambda: cached.write_bytes(content.replace(b"memwatch", b"memwitch")),
        "open file": lambda: cached.chmod(0o664),
        "open folder": lambda: cached.parent.chmod(0o777),
    }[damage]()
    assert cache.find_library(settings, cached.name) is None


def test_a_folder_that_others_can_write_to_is_not_built_into(settings, cached):
    cached.parent.chmod(0o777)
    with pytest.raises(MemwatchError, match=r"other users can write to it.*MEMWATCH_CACHE_DIR"):
        build.build_library(settings)


def test_the_environment_comes_before_the_users_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/home/trainer/.cache")
    environment, user, _ = map(str, cache.cache_folders(Settings()))
    assert environment.startswith(sys.prefix)
    assert user == "/home/trainer/.cache/memwatch"


def test_another_torch_or_another_source_has_another_name(monkeypatch, tmp_path):
    names = {sources.library_name()}
    copy = shutil.copytree(recipe.SOURCE_DIR.parent, tmp_path / "shim") / "csrc"
    monkeypatch.setattr(recipe, "SOURCE_DIR", copy)
    assert sources.library_name() in names
    (copy / "core/ledger.h").write_text("// changed")
    names.add(sources.library_name())
    monkeypatch.setattr(torch.version, "git_version", "rebuilt")
    names.add(sources.library_name())
    assert len(names) == 3


def test_the_empty_tables_are_not_in_the_file_that_every_job_checks(real_build):
    assert real_build.stat().st_size < 4 << 20


def test_a_cached_build_needs_no_compiler(python, settings, cached):
    done = python.run_code(COUNT, MEMWATCH=1, MEMWATCH_CACHE_DIR=settings.cache_dir, PATH="")
    assert (int(done.stdout), done.stderr) == (MiB, "")


@pytest.mark.parametrize("switch", ["1", None])
def test_with_no_compiler_the_job_runs_on_with_one_warning(
    python, settings, records, device, switch
):
    code = f"""
        import pytest, torch, memwatch
        kept = torch.empty(1 << 20, dtype=torch.uint8, device="{device}")
        memwatch.reset_peaks()
        snapshot = memwatch.snapshot()
        print(snapshot.device, snapshot.allocated_bytes, snapshot.reserved_bytes)
        assert snapshot.peak_allocated_bytes is snapshot.peak_reserved_bytes is None
        assert (snapshot - snapshot).peak_allocated_bytes is snapshot.ooms is None
        with pytest.raises(memwatch.MemwatchError, match="Install g"):
            memwatch.scope("step")
        assert memwatch.enable() is False
    """
    variables = {"MEMWATCH_CACHE_DIR": settings.cache_dir, "PATH": "/nowhere", "CXX": None}
    done = python.run_code(code, MEMWATCH=switch, **variables)
    assert done.stdout == ("cpu None None\n" if device == "cpu" else f"cuda:0 {MiB} {2 * MiB}\n")
    (line,) = warnings_in(done.stderr)
    assert "No C++ compiler is on PATH. Install g++" in line
    assert not records.exists()
