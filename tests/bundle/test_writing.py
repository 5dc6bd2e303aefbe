"""`memwatch bundle`, and the commands of what it writes."""

import os
import shutil
import stat
import sys

import pytest

import memwatch
from tests.support import eventually, scrape, values_of

pytestmark = pytest.mark.fresh

JOB = "import torch; kept = torch.empty(1 << 20, dtype=torch.uint8); print(); input()"


def test_every_user_can_read_it_and_it_names_no_path_of_its_own(bundle):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in bundle.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644), (False, 0o755)}
    assert {path.parent.name for path in bundle.rglob("*.so")} == {"prebuilt"}
    assert not [path for path in bundle.rglob("*") if path.is_symlink()]
    assert not (bundle / "lib/torch").exists()


def test_its_readers_run_with_no_package_at_all(python, tmp_path, bundle):
    job = python.start_code(JOB, MEMWATCH=1)
    job.stdout.readline()
    (tmp_path / "link").symlink_to(bundle / "bin/memwatch")

    def output(*arguments, status=0):
        done = python.run("-S", "link", *arguments, status=status, MEMWATCH=1)
        return done.stdout + done.stderr

    eventually(
        lambda: (
            "allocated 1.00 MiB"
            in output("report", "--html", "r.html", "--json") + output("report")
        )
    )
    assert "<h1>memwatch report" in (tmp_path / "r.html").read_text()
    assert "1.00 MiB" in output("top")
    eventually(lambda: [*(tmp_path / "records").glob("*.profile")])
    assert "Wrote" in output("profile", job.pid, "-o", "peak.html")
    assert "No problems" in output("doctor")
    assert memwatch.__version__ in output("--version")
    assert "needs torch" in output("build", status=1)
    url = python.start("-S", "link", "serve", "--port", 0).stdout.readline().split()[-1]
    assert values_of(scrape(url))["allocated_bytes"] == 1 << 20


def test_it_replaces_an_earlier_bundle_even_from_within(python, tmp_path, bundle):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "lib/stale.py").touch()
    (copy / "notes.txt").touch()
    done = python.run("-S", copy / "bin/memwatch", "bundle", "copy/", PATH="/nowhere")
    assert "with shims for torch 2." in done.stdout
    assert sorted(os.listdir(copy)) == ["bin", "hook", "lib", "memwatch-bundle.txt", "notes.txt"]
    assert sorted(os.listdir(copy / "lib")) == sorted(os.listdir(bundle / "lib"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["taken"], 1, "is not a bundle, and its lib would be replaced"),
        (["a:b"], 2, "colon"),
        (["taken/lib/file"], 2, "is a file"),
        (["taken/lib/file/new"], 1, "Not a directory"),
        (["new", "--python", "/bin/false"], 1, "/bin/false cannot compile the bundle"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(python, tmp_path, arguments, status, message):
    (tmp_path / "taken/lib").mkdir(parents=True)
    (tmp_path / "taken/lib/file").touch()
    assert message in python.run("-m", "memwatch", "bundle", *arguments, status=status).stderr
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]


def test_doctor_sees_a_hook_that_comes_through_addsitedir(python, tmp_path, bare_python):
    packages = os.path.dirname(pytest.__path__[0])
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({packages!r})")
    done = python.run("-m", "memwatch", "doctor", executable=bare_python, PYTHONPATH=tmp_path)
    assert f"MEMWATCH=1 loads {memwatch.__path__[0]}" in done.stdout

    path = os.pathsep.join([os.path.dirname(memwatch.__path__[0]), *sys.path[1:]])
    done = python.run("-m", "memwatch", "doctor", executable=bare_python, PYTHONPATH=path, status=1)
    assert "MEMWATCH=1 does nothing" in done.stdout
