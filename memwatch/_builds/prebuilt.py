"""The shims that came with this package, from the prebuilt wheel or a bundle."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memwatch._builds.recipe import BuildName

FOLDER = Path(__file__).parents[1] / "_shim/prebuilt"


def builds_in(folder: Path) -> Iterator[tuple[BuildName, Path]]:
    with suppress(OSError):
        for file_name in sorted(os.listdir(folder)):
            if name := BuildName.parse(file_name):
                yield name, folder / file_name


def candidates(file_name: str) -> list[Path]:
    """Those that would do in place of a build of that name."""
    wanted = BuildName.parse(file_name)
    found = [path for name, path in builds_in(FOLDER) if wanted and name.can_replace(wanted)]
    return [] if not found or os.statvfs(FOLDER).f_flag & os.ST_NOEXEC else found


def is_trusted(path: Path) -> bool:
    """Whoever can change this code runs with the job's rights already, and nobody else may."""
    status, code = path.stat(), os.stat(__file__)
    shared = code.st_mode & (stat.S_IWOTH | stat.S_IWGRP * (status.st_gid == code.st_gid))
    is_more_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) & ~shared
    return status.st_uid in (0, os.geteuid(), code.st_uid) and not is_more_open
