"""The shim's source text, and the name that its build has in a cache."""

import hashlib
import os
from pathlib import Path

import torch

from memwatch._record.statistics import DETAIL_STATISTICS, SNAPSHOT_STATISTICS, UNKNOWN

SOURCE_DIR = Path(__file__).parent / "csrc"
TORCH_DIR = Path(torch.__file__).parent


def torch_has_cuda() -> bool:
    return torch.version.cuda is not None


def torch_is_for_rocm() -> bool:
    return torch.version.hip is not None


def generated_files() -> dict[str, str]:
    figures = "#pragma once\n#include <cstdint>\nnamespace memwatch {\n"
    figures += f"constexpr int64_t kUnknown = {UNKNOWN};\n"
    for struct, statistics in (("Figures", SNAPSHOT_STATISTICS), ("Details", DETAIL_STATISTICS)):
        members = "".join(f"  int64_t {statistic.name} = kUnknown;\n" for statistic in statistics)
        figures += f"struct {struct} {{\n{members}}};\n"
    figures += "}\n"
    # One translation unit, because nearly all of the build's time goes on torch's headers.
    names = sorted(path.relative_to(SOURCE_DIR) for path in SOURCE_DIR.rglob("*.cpp"))
    wanted = [name for name in names if torch_has_cuda() or "cuda" not in name.parts]
    return {"figures.h": figures, "shim.cpp": "".join(f'#include "{name}"\n' for name in wanted)}


def library_name() -> str:
    """Differs whenever a build might: with torch's build, the platform, the sources or the flags.

    Every job computes this as it starts, so it runs no program and reads only a few small files.
    """
    c10 = TORCH_DIR / "lib" / "libc10.so"
    facts = (
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        c10.stat().st_size if c10.exists() else None,  # a local rebuild keeps its version
        os.uname().machine,
        os.confstr("CS_GNU_LIBC_VERSION"),
        generated_files(),
    )
    digest = hashlib.sha256(repr(facts).encode())
    recipe = [SOURCE_DIR.parent / name for name in ("interface.py", "toolchain.py")]
    for path in sorted(SOURCE_DIR.rglob("*.*")) + recipe:
        digest.update(path.read_bytes())
    return f"shim-torch{torch.__version__.partition('+')[0]}-{digest.hexdigest()[:16]}.so"
