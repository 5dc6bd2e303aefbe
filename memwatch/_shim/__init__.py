"""The C++ shim: its sources, its cached build, and the bindings to it."""

# Importing torch can start memwatch, which imports this package's modules. Doing it here means that
# none of them is half imported at that moment.
import torch  # noqa: F401
