"""The shim's source text for the installed torch, and the name that its build has."""

import hashlib
import os
from pathlib import Path

import torch

from memwatch._builds import recipe

TORCH_DIR = Path(torch.__file__).parent


def torch_has_cuda() -> bool:
    return torch.version.cuda is not None


def torch_is_for_rocm() -> bool:
    return torch.version.hip is not None


def generated_files() -> dict[str, str]:
    # One translation unit, because nearly all of the build's time goes on torch's headers.
    names = sorted(path.relative_to(recipe.SOURCE_DIR) for path in recipe.SOURCE_DIR.rglob("*.cpp"))
    wanted = [name for name in names if torch_has_cuda() or "cuda" not in name.parts]
    unit = "".join(f'#include "{name}"\n' for name in wanted)
    return {"figures.h": recipe.figures_header(), "shim.cpp": unit}


def library_name() -> str:
    """Differs whenever a build might. Every job computes it as it starts, so it runs no program."""
    version = torch.__version__.partition("+")[0]
    name = recipe.BuildName(version, _torch_digest(), recipe.recipe_digest(), recipe.host_glibc())
    return str(name)


def _torch_digest() -> str:
    """A rebuild of torch keeps its version and commit, but not the bytes of its allocators.

    PyPI's wheels of one release agree in all of these, whichever Python they are for.
    """
    sizes = [path.stat().st_size for path in _libraries("libtorch_cpu.so")]
    built = torch.__version__, torch.version.git_version, torch.version.cuda, os.uname().machine
    digest = hashlib.sha256(repr((built, sizes)).encode())
    for path in _libraries("libc10.so", "libc10_cuda.so"):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _libraries(*names: str) -> list[Path]:
    return [path for name in names if (path := TORCH_DIR / "lib" / name).exists()]
