"""Finding headers, in the layouts that pip, conda and a CUDA toolkit make."""

import os
import sys

import pytest
import torch

from memwatch import MemwatchError
from memwatch._shim import toolchain

SITE = "env/lib/python3/site-packages"
CONDAS_CUDA = f"env/targets/{os.uname().machine}-linux"


@pytest.fixture
def add(tmp_path, monkeypatch):
    """An empty installation of torch, for a CUDA that no toolkit on this host can be."""
    monkeypatch.setattr(toolchain, "TORCH_DIR", tmp_path / SITE / "torch")
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))

    def add(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    add(f"{SITE}/torch/lib/libc10.so")
    return add


@pytest.fixture
def conda(add, tmp_path):
    add("env/conda-meta/history")
    link = tmp_path / SITE / "torch/lib/libc10.so"
    link.symlink_to(link.rename(tmp_path / "env/lib/libc10.so"))


def add_cuda(add, root, version, *, with_crt=True):
    add(f"{root}/include/cuda_runtime_api.h", f"#define CUDART_VERSION  {version}\n")
    if with_crt:
        add(f"{root}/include/crt/host_defines.h")


def test_condas_headers_are_found_beside_its_libraries(add, conda, tmp_path):
    add(f"{SITE}/torch/include/cpuinfo.h")
    add("env/include/c10/core/Allocator.h")
    add_cuda(add, CONDAS_CUDA, 99010)
    assert toolchain.find_torch_headers() == tmp_path / "env/include"
    assert toolchain.find_cuda_headers() == [tmp_path / CONDAS_CUDA / "include"]


def test_condas_cure_is_held_to_torchs_cuda(conda):
    cure = r"conda install --freeze-installed cuda-cudart-dev_linux-\w+=99\.1 cuda-crt-dev"
    with pytest.raises(MemwatchError, match=cure):
        toolchain.find_cuda_headers()


def test_another_cudas_runtime_is_passed_over_and_its_crt_comes_second(add, tmp_path):
    triton = f"{SITE}/triton/backends/nvidia"
    add_cuda(add, triton, 98080)
    with pytest.raises(MemwatchError, match=r"CUDA 99 is missing.*nvidia-cuda-runtime==99\.\*"):
        toolchain.find_cuda_headers()
    add_cuda(add, "toolkit", 99000, with_crt=False)
    assert toolchain.find_cuda_headers() == [tmp_path / r / "include" for r in ("toolkit", triton)]


def test_missing_headers_of_torchs_are_a_clear_error(add):
    with pytest.raises(MemwatchError, match=r"not in .*site-packages/torch/include\. Reinstall"):
        toolchain.find_torch_headers()
