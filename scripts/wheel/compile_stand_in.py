"""Compiles the stand-in CUDA runtime in the given folder, and prints what to preload."""

import sys
from pathlib import Path

from tests import stand_in

stand_in.BUILD_DIR = Path(sys.argv[1])
print(stand_in.environment()["LD_PRELOAD"])
