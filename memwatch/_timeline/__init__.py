"""Instruments modules, compiled code and CUDA graphs with spans, and opens timelines of them."""

import torch  # noqa: F401  (first, for the reason that memwatch._shim gives)
