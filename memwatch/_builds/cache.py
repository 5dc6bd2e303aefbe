"""Where built shims are kept, and which of them may be loaded."""

import hashlib
import os
import stat
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memwatch._builds import prebuilt
from memwatch._errors import MemwatchError
from memwatch._settings import Settings
from memwatch._threads import call_with_timeout

_SEAL_BYTES = hashlib.sha256().digest_size
_PIECE_BYTES = 64 << 10
_TIMEOUT_SECONDS = 30  # a thousand ranks may be reading one file


def cache_folders(settings: Settings) -> list[Path]:
    if settings.cache_dir is not None:
        return [settings.cache_dir]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [
        Path(sysconfig.get_path("data"), "lib", "memwatch"),
        Path(user_cache, "memwatch"),
        Path(os.environ.get("TMPDIR") or "/tmp", f"memwatch-{os.geteuid()}"),
    ]
    return [folder for folder in folders if folder.is_absolute()]  # "~" stays if there is no home


def is_trusted(path: Path) -> bool:
    """A library runs with the job's rights, so only the job's user or root may have written it."""
    status = path.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def seal(library: bytes) -> bytes:
    """Append a digest. The loader ignores it; without it, a cut file would crash the job."""
    return library + hashlib.sha256(library).digest()


def is_loadable(path: Path) -> bool:
    trusts = prebuilt.is_trusted if path.parent == prebuilt.FOLDER else is_trusted
    try:
        return trusts(path.parent) and trusts(path) and path.is_file() and _is_sealed(path)
    except OSError:
        return False


def _is_sealed(path: Path) -> bool:
    """Read in pieces, or copies of the library would count in the job's peak of host memory."""
    digest, library_bytes = hashlib.sha256(), path.stat().st_size - _SEAL_BYTES
    with path.open("rb") as file:
        for offset in range(0, library_bytes, _PIECE_BYTES):
            digest.update(file.read(min(_PIECE_BYTES, library_bytes - offset)))
        return library_bytes > 0 and file.read() == digest.digest()


def find_library(settings: Settings, name: str) -> Path | None:
    """The caches come first, so that `memwatch build --force` can overrule a prebuilt shim."""
    cached = [folder / name for folder in cache_folders(settings)]

    def find() -> Path | None:
        return next(filter(is_loadable, cached + prebuilt.candidates(name)), None)

    try:
        return call_with_timeout(find, _TIMEOUT_SECONDS)
    except TimeoutError:
        raise MemwatchError(
            "The shim's disk does not answer. Set MEMWATCH_CACHE_DIR to a local folder."
        ) from None


@contextmanager
def pinned(path: Path) -> Iterator[Path]:
    """A name for a loadable library that no other user can redirect while it is loaded."""
    if path.parent == prebuilt.FOLDER:  # whoever could redirect it could do so to this code too
        yield path
        return
    folder = path.parent.resolve()
    if all(map(_is_safe_from_renames, folder.parents)):
        yield _checked(folder / path.name)
        return
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield _checked(Path(f"/proc/self/fd/{descriptor}", path.name))
    finally:
        os.close(descriptor)


def _is_safe_from_renames(folder: Path) -> bool:
    status = folder.stat()
    return is_trusted(folder) or (status.st_uid == 0 and bool(status.st_mode & stat.S_ISVTX))


def _checked(path: Path) -> Path:
    if not is_loadable(path):
        raise MemwatchError(
            f"{path.name} changed as it was being loaded. Set MEMWATCH_CACHE_DIR to a folder that "
            "only you can write to."
        )
    return path


def writable_folder(settings: Settings, *, make: bool = True) -> Path:
    """The first cache folder that a build can go into."""
    faults = []
    for folder in cache_folders(settings):
        try:
            if make:
                _make_readable_folder(folder)
            fault = _fault_of(folder)
        except OSError as error:
            fault = error.strerror
        if fault is None:
            return folder
        faults.append(f"{folder}: {fault}")
    raise MemwatchError(
        f"There is no folder to keep the shim in ({'; '.join(faults)}). "
        "Set MEMWATCH_CACHE_DIR to another, which only you can write to."
    )


def _fault_of(folder: Path) -> str | None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        return "not a folder"
    if nearest == folder and not is_trusted(folder):
        return "other users can write to it"
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        return "it is mounted noexec"
    return None if os.access(nearest, os.W_OK | os.X_OK, effective_ids=True) else "not writable"


def _make_readable_folder(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o755, parents=True)
        folder.chmod(0o755)  # whatever the umask: what root builds is for every user
