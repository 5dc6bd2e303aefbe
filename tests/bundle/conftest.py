import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

OURS = "memwatch", "_editable", "pynvml", "nvidia_ml_py", "click", "rich", "prometheus_client"


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """Written under a strict umask, and then moved."""
    folder = tmp_path_factory.mktemp("bundle")
    command = [sys.executable, "-m", "memwatch", "bundle", folder / "first"]
    environment = {**os.environ, "PATH": "/nowhere"}
    subprocess.run(command, check=True, capture_output=True, umask=0o077, env=environment)
    return (folder / "first").rename(folder / "moved é")


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """It has torch, but neither memwatch nor the libraries that only memwatch needs."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith((*OURS, "__pycache__")):
            (packages / path.name).symlink_to(path)
    return folder / "bin/python"


@pytest.fixture
def attached(bundle, bare_python, tmp_path):
    """What runs a job from the bundle, with no compiler and no cached shim."""
    return {
        "executable": bare_python,
        "PYTHONPATH": bundle / "hook",
        "MEMWATCH": 1,
        "MEMWATCH_CACHE_DIR": tmp_path / "no-cache",
        "PATH": "/nowhere",
        "CXX": None,
    }
