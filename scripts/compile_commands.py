"""Prints a compile database of the shim, for clangd and other editors' tools.

The real build is one translation unit. Here each file is its own, with the same flags.
"""

import json
import sys
from pathlib import Path

from memwatch._builds import recipe
from memwatch._shim import sources, toolchain


def compile_database(generated_dir: Path) -> list[dict[str, object]]:
    """Also writes the generated headers, into `generated_dir`."""
    generated_dir.mkdir(parents=True, exist_ok=True)
    for name, text in sources.generated_files().items():
        (generated_dir / name).write_text(text)
    command = toolchain.compile_command()
    # What follows the source's name is for the linker.
    flags = [word for word in command[: command.index("shim.cpp")] if word != "-shared"]
    languages = {".cpp": "c++", ".h": "c++-header"}
    return [
        {
            "directory": str(generated_dir),
            "file": str(path),
            "arguments": [*flags, "-x", languages[path.suffix], "-c", str(path)],
        }
        for path in sorted(recipe.SOURCE_DIR.rglob("*"))
        if path.suffix in languages
    ]


if __name__ == "__main__":
    print(json.dumps(compile_database(Path(sys.argv[1]).resolve()), indent=2))
