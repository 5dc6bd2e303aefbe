"""What MEMWATCH=1 and enable() do: turn each feature on, and keep the process's record."""

import torch  # noqa: F401  (first, for the reason that memwatch._shim gives)
