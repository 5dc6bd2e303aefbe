"""What all code inside a job builds on: the loaded shim, devices, and the process's identity."""

import torch  # noqa: F401  (first, for the reason that memwatch._shim gives)
