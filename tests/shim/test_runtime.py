"""The shim where its compiler, torch's and the C++ library differ, as under Anaconda's Python."""

import re
import subprocess

import pytest

from memwatch._builds import cache
from memwatch._settings import Settings
from memwatch._shim import sources, toolchain
from tests import stand_in
from tests.support import warnings_in


def newest_versions_needed(library):
    listing = subprocess.check_output(["readelf", "--version-info", "-W", library], text=True)
    newest = {}
    for family, number in re.findall(r"Name: (GLIBCXX|CXXABI)_([\d.]+)", listing):
        newest[family] = max(newest.get(family, ()), tuple(map(int, number.split("."))))
    return newest


def test_the_shim_needs_no_newer_library_than_torch_does(real_build):
    shims = newest_versions_needed(real_build)
    torchs = newest_versions_needed(sources.TORCH_DIR / "lib/libtorch_cpu.so")
    assert shims["GLIBCXX"] <= torchs["GLIBCXX"]
    assert shims["CXXABI"] <= torchs["CXXABI"]


@pytest.mark.stress
@pytest.mark.stand_in
def test_a_build_by_clang_is_installed_and_counts(python):
    code = """
        import memwatch, torch
        torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        print(memwatch.snapshot().peak_allocated_bytes)
    """
    folder = stand_in.BUILD_DIR / "clang"  # kept, so that only a change to the C++ compiles again
    done = python.run_code(code, MEMWATCH=1, CXX="clang++", MEMWATCH_CACHE_DIR=folder)
    assert (done.stdout, warnings_in(done.stderr)) == (f"{1 << 20}\n", [])
    assert b"clang version" in (folder / sources.library_name()).read_bytes()


def test_a_build_that_needs_a_newer_library_costs_one_line_with_the_cure(python, tmp_path):
    def link(name, code, *flags):
        command = [*toolchain.find_compiler(), "-shared", "-fPIC", "-xc", "-", "-xnone", *flags]
        subprocess.run([*command, "-o", name], input=code, text=True, cwd=tmp_path, check=True)

    (tmp_path / "versions").write_text("GLIBCXX_9.9 { global: *; };")
    link("new.so", "void new() {}", "-Wl,-soname,libstdc++.so.6,--version-script,versions")
    link("shim.so", "void new(); void use() { new(); }", "new.so")
    folder = cache.writable_folder(Settings(cache_dir=tmp_path / "cache"))
    (built := folder / sources.library_name()).touch(0o644)
    built.write_bytes(cache.seal((tmp_path / "shim.so").read_bytes()))

    code = "import torch; print(int(torch.ones(3).sum()))"
    done = python.run_code(code, MEMWATCH=1, MEMWATCH_CACHE_DIR=folder)
    (line,) = warnings_in(done.stderr)
    assert done.stdout == "3\n"
    assert "GLIBCXX_9.9" in line
    assert "name an older compiler in CXX" in line
