"""Notices the files that a test maps as tensors, which never pass through torch's allocator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch


@contextmanager
def noting_mapped_files(sizes: dict[str, int]) -> Iterator[None]:
    """Fills `sizes`, by file. safetensors and torch.load(mmap=True) both map through these."""

    def noting(from_file: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(from_file)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            mapped = from_file(*args, **kwargs)
            name = str(args[0] if args else kwargs.get("filename"))
            size_bytes = mapped.nbytes if isinstance(mapped, torch.Tensor) else mapped.nbytes()
            sizes[name] = max(size_bytes, sizes.get(name, 0))
            return mapped

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        storage = torch.UntypedStorage
        patch.setattr(storage, "from_file", staticmethod(noting(storage.from_file)))
        patch.setattr(torch, "from_file", noting(torch.from_file))
        yield
