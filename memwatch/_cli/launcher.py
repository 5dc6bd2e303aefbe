#!/usr/bin/env python3
# A bundle's bin/memwatch. A host's python3 may be as old as 3.6, and must be able to parse it.
import os
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    import shutil
    import subprocess

    for minor in range(20, 9, -1):
        python = shutil.which(f"python3.{minor}")
        # pyenv's shims are on PATH whether they work or not.
        if python and subprocess.call([python, "-c", ""], stderr=subprocess.DEVNULL) == 0:
            # Not os.environ, to which Python adds LC_CTYPE in the C locale.
            with open("/proc/self/environ", "rb") as file:
                entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
            environ = {name: value for name, _, value in entries if name}
            os.execve(python, [python, *sys.argv], environ)
    sys.exit(
        f"memwatch needs Python 3.10 or newer. Put one on PATH, or run `PYTHON {sys.argv[0]}`."
    )

# With MEMWATCH set, this Python may have loaded a memwatch of its own, of another release.
if "memwatch._hook" in sys.modules:
    sys.modules["memwatch._hook"].disarm()
for name in [name for name in sys.modules if name.partition(".")[0] == "memwatch"]:
    del sys.modules[name]
sys.path.insert(
    0, os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "lib")
)

from memwatch._cli.main import main  # noqa: E402

main(prog_name="memwatch")
