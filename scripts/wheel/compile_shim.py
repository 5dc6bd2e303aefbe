"""Prints the path of the shim for this torch, which is compiled if need be."""

from memwatch._settings import current_settings
from memwatch._shim.build import build_library

print(build_library(current_settings()))
