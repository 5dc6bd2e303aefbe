"""Compares the installed torch's allocator interface with what the shim forwards.

A virtual method that is not forwarded still compiles, then throws or silently does nothing.
"""

import re
from pathlib import Path

import torch

from memwatch._builds.recipe import SOURCE_DIR
from memwatch._errors import MemwatchError

_OLDEST, _NEWEST = 209, 216
_SUPPORTED = "2.9 to 2.16"

_CLASSES = {
    "Allocator": "c10/core/Allocator.h",
    "DeviceAllocator": "c10/core/CachingDeviceAllocator.h",
    "CUDAAllocator": "c10/cuda/CUDACachingAllocator.h",
    "CUDAPluggableAllocator": "torch/csrc/cuda/CUDAPluggableAllocator.h",
}
_FINAL_IN_THE_BASE = {"copy_data"}
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)


def _code(path: Path) -> str:
    return _COMMENT_OR_STRING.sub(" ", path.read_text(encoding="utf-8", errors="replace"))


def _class_body(code: str, name: str) -> str | None:
    opening = re.search(rf"\b(?:class|struct)\s+(?:\w+\s+)?{name}\b[^;{{]*{{", code)
    if opening is None:
        return None
    depth = 1
    for brace in re.finditer("[{}]", code[opening.end() :]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return code[opening.end() :][: brace.start()]
    return None


def _refusal(cause: str, cure: str = "upgrade memwatch") -> MemwatchError:
    return MemwatchError(
        f"torch {torch.__version__} is not supported: {cause}. Use torch {_SUPPORTED}, or {cure}."
    )


def torch_release() -> int:
    """211 for torch 2.11."""
    parts = re.match(r"(\d+)\.(\d+)", torch.__version__)
    if parts is None:
        raise _refusal("its version has no number", "unset MEMWATCH")
    return 100 * int(parts[1]) + int(parts[2])


def check_version() -> None:
    """A later release is tried, since it may pass every other check."""
    if torch_release() < _OLDEST:
        raise _refusal("it is too old", "unset MEMWATCH")


def cure_for_a_failed_build() -> str:
    if torch_release() > _NEWEST:
        return f"torch {torch.__version__} is newer than {_SUPPORTED}, so upgrade memwatch."
    return "It needs g++ 10 or newer; CXX chooses the compiler."


def checked_virtual_methods(include_dir: Path) -> set[str]:
    """The CUDA allocator's virtual methods. Raises unless the shim forwards every one."""
    declared: set[str] = set()
    for name, header in _CLASSES.items():
        path = include_dir / header
        body = _class_body(_code(path), name) if path.exists() else None
        if body is None:
            raise _refusal(f"class {name} is not in {header}")
        declared.update(re.findall(r"\bvirtual\s[^;{~]*?(\w+)\s*\(", body))
    cuda = SOURCE_DIR / "backends/cuda"
    classes = _code(cuda / "torch/forwarder.h") + _code(cuda / "shim.h")
    forwarded = set(re.findall(r"(\w+)\([^;{}]*\)\s*(?:const\s+)?override", classes))
    if unknown := sorted(declared - forwarded - _FINAL_IN_THE_BASE):
        listed = ", ".join(unknown)
        raise _refusal(f"its allocator has virtual methods that the shim does not know ({listed})")
    return declared


def workspace_form(include_dir: Path) -> str:
    """Which of its known forms torch's table of cuBLAS workspaces has. Raises on any other."""
    header = include_dir / "ATen/cuda/CUDAContextLight.h"
    code = "".join(_code(header).split()) if header.exists() else ""
    table = "std::map<std::tuple<void*,void*>,{}>".format
    locked = "structWorkspaceMapWithMutex{{{}map;std::shared_mutexmutex;}};".format
    forms = {
        "UNLOCKED": table("at::DataPtr") + "&cublas_handle_stream_to_workspace();",
        "LOCKED": locked(table("at::DataPtr")),
        "SIZED": locked(table("std::pair<at::DataPtr,size_t>")),
    }
    for form, declaration in forms.items():
        if declaration in code:
            return form
    raise _refusal("it keeps cuBLAS workspaces in a way that the shim does not know")


def check_gauges(library: Path) -> None:
    """Were they renamed, the shim would build and load, and count nothing."""
    content = library.read_bytes() if library.exists() else b""
    for figure in (b"allocated_bytes", b"reserved_bytes"):
        if b"pytorch.CUDACachingAllocator." + figure not in content:
            raise _refusal(f"its allocator has no gauge for {figure.decode()}")
