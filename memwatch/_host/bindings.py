"""Finds NVML's Python bindings, which a job that is watched from a bundle may not have."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

_BESIDE_THE_PACKAGE = Path(__file__).parents[2] / "pynvml.py"


def load_pynvml() -> Any:
    is_hidden = str(_BESIDE_THE_PACKAGE.parent) not in sys.path and _BESIDE_THE_PACKAGE.exists()
    return _load_privately() if is_hidden else import_module("pynvml")


@cache
def _load_privately() -> Any:
    """Under another name, since torch and others act differently where they can import pynvml."""
    spec: Any = spec_from_file_location("memwatch._pynvml", _BESIDE_THE_PACKAGE)
    module = sys.modules[spec.name] = module_from_spec(spec)  # it looks itself up as it loads
    spec.loader.exec_module(module)
    return module
