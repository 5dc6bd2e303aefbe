"""The job image's RUN step, with stand-ins for the programs that would change this machine."""

import re
import shutil
import subprocess

import pytest

from tests.deploy.dashboard import ROOT

# A package is a file in bin. Installing g++ brings gcc, and nothing needs `orphan`.
STAND_INS = {
    "apt-get": """
        cd "$PATH"
        case $1 in
        install) for name in g++ gcc; do echo > $name; chmod +x $name; done ;;
        purge) for word; do case $word in
            --auto-remove) /bin/rm -f gcc orphan ;; purge | -*) ;; *) /bin/rm -f "$word" ;;
        esac; done ;;
        esac""",
    "dpkg-query": 'cd "$PATH"; for name in *; do echo "installed $name"; done',
    "pip": 'case "$PIP_BREAK_SYSTEM_PACKAGES $*" in 1\\ *) ;; *) exit 1 ;; esac',
    "memwatch": "command -v g++ || command -v c++ || command -v clang++",
    "rm": "",
}


@pytest.mark.parametrize("base", [[], ["gcc", "orphan"], ["g++", "gcc"], ["clang++"]], ids=str)
def test_an_externally_managed_base_ends_with_the_packages_that_it_had(tmp_path, base):
    text = (ROOT / "deploy/docker/job.Dockerfile").read_text().replace("\\\n", "")
    (step,) = re.findall(r"^RUN (.*)", text, re.M)
    for name, body in (STAND_INS | dict.fromkeys(base, "")).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("chmod", "grep", "sed"):
        (tmp_path / name).symlink_to(shutil.which(name))
    before = set(tmp_path.iterdir())
    subprocess.run(["/bin/sh", "-c", step], env={"PATH": str(tmp_path)}, check=True)
    assert set(tmp_path.iterdir()) == before
