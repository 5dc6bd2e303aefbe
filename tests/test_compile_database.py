"""What `make compile_commands.json` gives an editor."""

import subprocess

from memwatch._builds import recipe
from scripts.compile_commands import compile_database


def test_every_file_is_listed_with_a_command_that_works(tmp_path):
    entries = {entry["file"]: entry for entry in compile_database(tmp_path / "generated")}
    assert set(entries) == set(map(str, recipe.SOURCE_DIR.rglob("*.*")))
    entry = entries[str(recipe.SOURCE_DIR / "core/ledger.h")]
    command = [*entry["arguments"], "-fsyntax-only", "-H"]
    done = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "./figures.h" in done.stderr  # among the headers that were read
