"""Each way to install it, in a fresh environment away from the checkout."""

import pkgutil
import shutil
import site
import stat
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import memwatch
from memwatch._record.reader import read_folder
from tests import stand_in
from tests.support import MiB, as_another_user, figures_by_device

ROOT = Path(__file__).parents[1]
SCRIPT = "import sys, torch; torch.empty(1 << 20, dtype=torch.uint8, device=sys.argv[1])"


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def built(folder, kind):
    check(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", folder, ROOT)
    (path,) = folder.iterdir()
    return path


def git_url(folder):
    """Of the files as they are now, which may not be the last commit's."""
    with zipfile.ZipFile(built(folder / "wheel", "wheel")) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if "dist-info" not in name])
    shutil.rmtree(folder / "wheel")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        check("git", *words, cwd=folder)
    return f"git+{folder.as_uri()}"


def install(source, tmp_path):
    """Gives the new environment's Python."""
    venv.create(tmp_path / "env")
    interpreter = tmp_path / "env/bin/python"
    # Lends it torch and the build backend. A folder named in a .pth file has its own ones ignored.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed"
    check(interpreter, "-m", "pip", "install", *options, source, cwd=tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return interpreter


def test_the_public_names_are_those_listed():
    assert [name for name in dir(memwatch) if name[0] != "_"] == memwatch.__all__
    assert all(callable(getattr(memwatch, name)) for name in memwatch.__all__)
    assert not hasattr(memwatch, "settings")


def test_the_classes_that_released_pickles_name_are_still_there():
    for name in (
        "_job.snapshots:SnapshotChange",
        "_job.snapshots:ModuleBytes",
        "_job.scopes:_Pass",
        "_holders.finding:Holder",
        "_holders.finding:Holders",
    ):
        assert isinstance(pkgutil.resolve_name(f"memwatch.{name}"), type)


def test_the_wheel_holds_the_package_and_the_hook_alone(tmp_path):
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(built(tmp_path, "wheel")).namelist()}
    assert tops == {"memwatch", "memwatch.pth", f"memwatch-{memwatch.__version__}.dist-info"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_once_installed_it_watches_an_unchanged_script(python, records, tmp_path, real_build, kind):
    source = git_url(tmp_path / kind) if kind == "git" else built(tmp_path / kind, kind)
    interpreter = install(source, tmp_path)
    # A build's name is a digest of its sources, so this is found only if all of them came along.
    (tmp_path / "env/lib/memwatch").mkdir(mode=0o755)
    shutil.copy(real_build, tmp_path / "env/lib/memwatch")

    done = python.run("train.py", "cpu", executable=interpreter, MEMWATCH=1, CXX="none")
    assert done.stderr == ""
    (entry,) = read_folder(records).entries
    assert figures_by_device(entry)["cpu"]["peak_allocated_bytes"] == MiB
    where = python.run("-c", "import memwatch; print(memwatch.__file__)", executable=interpreter)
    assert where.stdout.startswith(str(tmp_path / "env"))


@pytest.mark.stand_in
def test_what_root_builds_with_no_driver_serves_another_user_with_no_compiler(
    python, records, tmp_path, quick_compiler
):
    interpreter = install(built(tmp_path / "wheel", "wheel"), tmp_path)
    no_driver = {**dict.fromkeys(stand_in.environment()), "CXX": quick_compiler()}
    python.run("build", executable=tmp_path / "env/bin/memwatch", HOME=tmp_path, **no_driver)
    (build,) = tmp_path.glob("env/lib/memwatch/*.so")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (build, build.parent)] == [0o644, 0o755]

    records.mkdir()
    records.chmod(0o1777)
    bare = {"PATH": "/nowhere", "CXX": None, "HOME": None, "STAND_IN_BOARD": None}
    assert as_another_user(python, interpreter, "train.py", "cuda", MEMWATCH=1, **bare).stderr == ""
    (entry,) = read_folder(records).entries
    assert (entry.owner, figures_by_device(entry)["cuda:0"]["peak_allocated_bytes"]) == (54321, MiB)
