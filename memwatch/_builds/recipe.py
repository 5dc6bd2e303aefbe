"""What a shim is made from, apart from torch, and how the name of a build says so."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from memwatch._record.statistics import DETAIL_STATISTICS, SNAPSHOT_STATISTICS, UNKNOWN

SOURCE_DIR = Path(__file__).parents[1] / "_shim/csrc"


class BuildName(NamedTuple):
    torch_version: str
    torch_digest: str
    recipe_digest: str
    glibc: tuple[int, int]  # the oldest that it loads on

    @classmethod
    def parse(cls, name: str) -> "BuildName | None":
        parts = re.fullmatch(r"shim-torch(.+)-(\w+)-(\w+)-glibc(\d+)\.(\d+)\.so", name)
        return parts and cls(parts[1], parts[2], parts[3], (int(parts[4]), int(parts[5])))

    def __str__(self) -> str:
        return "shim-torch{}-{}-{}-glibc{}.{}.so".format(*self[:3], *self.glibc)

    def can_replace(self, wanted: "BuildName") -> bool:
        return self[:3] == wanted[:3] and self.glibc <= wanted.glibc


def host_glibc() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]
    return int(major), int(minor)


def figures_header() -> str:
    text = "#pragma once\n#include <array>\n#include <cstdint>\nnamespace memwatch {\n"
    text += f"constexpr int64_t kUnknown = {UNKNOWN};\n"
    for struct, statistics in (("Figures", SNAPSHOT_STATISTICS), ("Details", DETAIL_STATISTICS)):
        members = "".join(f"  int64_t {statistic.name} = kUnknown;\n" for statistic in statistics)
        names = ", ".join(f'"{statistic.name}"' for statistic in statistics)
        values = ", ".join(statistic.name for statistic in statistics)
        members += f"  static constexpr const char* kNames[] = {{{names}}};\n"
        members += f"  auto values() const {{ return std::array{{{values}}}; }}\n"
        text += f"struct {struct} {{\n{members}}};\n"
    return text + "}\n"


def recipe_digest() -> str:
    """Of the sources, and of the code that chooses the compiler's flags."""
    digest = hashlib.sha256(figures_header().encode())
    paths = [os.path.join(top, name) for top, _, names in os.walk(SOURCE_DIR) for name in names]
    paths += [str(SOURCE_DIR.with_name(f"{n}.py")) for n in ("interface", "sources", "toolchain")]
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()[:12]
