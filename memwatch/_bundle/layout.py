"""Where the parts of a bundle are."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# It names the release that wrote the folder, and shows that a later one may replace it.
MARKER = "memwatch-bundle.txt"


def own_bundle() -> Path | None:
    """The bundle that this code is running from."""
    folder = PACKAGE.parents[1]
    return folder if PACKAGE.parent.name == "lib" and (folder / MARKER).exists() else None


def hook_folder() -> Path:
    """On PYTHONPATH, it brings this package to any Python."""
    return (own_bundle() or PACKAGE / "_bundle") / "hook"
