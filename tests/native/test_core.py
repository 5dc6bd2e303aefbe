"""Runs core_test.cpp, which is built with none of torch's headers or libraries."""

import re
import subprocess
from pathlib import Path

from memwatch._builds import recipe
from memwatch._shim import sources, toolchain

SOURCE = Path(__file__).with_name("core_test.cpp")


def test_the_core_passes_its_unit_tests(tmp_path):
    (tmp_path / "figures.h").write_text(sources.generated_files()["figures.h"])
    flags = ["-std=c++17", "-pthread", "-DMEMWATCH_CHECK_LOCKS", "-I.", f"-I{recipe.SOURCE_DIR}"]
    subprocess.run([*toolchain.find_compiler(), *flags, SOURCE], cwd=tmp_path, check=True)
    cases = re.findall(r"^static void (\w+)\(\)", SOURCE.read_text(), re.MULTILINE)
    assert cases
    for case in cases:
        done = subprocess.run([tmp_path / "a.out", case], capture_output=True, text=True)
        assert done.returncode == 0, f"{case}: {done.stderr}"
