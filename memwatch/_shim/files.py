"""The bridge to csrc/api/files.cpp: file I/O outside the job's descriptor table."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ssize_t
from pathlib import Path

from memwatch._shim.calling import bind


class Files:
    """Its methods raise OSError, and may hang with the disk."""

    def __init__(self, without_gil: ctypes.CDLL) -> None:
        self._read = bind(without_gil, "read_file", c_int, c_char_p, c_char_p, POINTER(c_ssize_t))
        self._create = bind(without_gil, "create_file", c_int, c_char_p, c_char_p, c_size_t, c_int)

    def read(self, path: Path) -> bytes:
        size = c_ssize_t(path.stat().st_size)
        data = ctypes.create_string_buffer(size.value)
        _check(self._read(os.fsencode(path), data, size))
        return data.raw[: size.value]

    def create(self, path: Path, data: bytes, mode: int = 0o666) -> None:
        _check(self._create(os.fsencode(path), data, len(data), mode))


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))
