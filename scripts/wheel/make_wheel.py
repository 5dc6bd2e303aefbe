"""Builds the manylinux wheel that holds a prebuilt shim for each torch in torches.txt.

Each shim is compiled against glibc 2.28. It must then run a job there, from the finished wheel.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WORK = ROOT / "build/wheel"  # kept, so that the next run downloads and compiles only what changed
GLIBC = "2.28"
PLATFORM = f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
MAX_BYTES = 10_000_000
PYTHON = "{}.{}".format(*sys.version_info)
TOOLS = WORK / f"tools-python{PYTHON}"


def run(*command: object, **variables: object) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MEMWATCH")}
    environment |= {name: str(value) for name, value in variables.items()}
    words = [*map(str, command)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}Status {done.returncode} from {shlex.join(words)}")
    return done.stdout.strip()


def install_tools() -> None:
    if (TOOLS / "specs").exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("The wheel needs micromamba, to get a compiler and glibc from conda-forge.")
    packages = f"python={PYTHON} gxx_impl_linux-64=13 sysroot_linux-64={GLIBC} patchelf uv".split()
    run("micromamba", "create", "-q", "-y", "-p", TOOLS, "-c", "conda-forge", *packages)
    # conda's compiler would make every job search this folder for libraries.
    specs = run(TOOLS / "bin/x86_64-conda-linux-gnu-g++", "-dumpspecs")
    (TOOLS / "specs").write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs) + "\n\n")


def install_torch(version: str) -> Path:
    folder = WORK / f"torch-{version}"
    options = "--cache-dir", WORK / "uv", "--python", TOOLS / "bin/python", "--target", folder
    run(TOOLS / "bin/uv", "pip", "install", "-q", "--no-config", *options, f"torch=={version}")
    return folder


def on_old_glibc(script: str, *arguments: object, path: list[Path], **variables: object) -> str:
    libraries = TOOLS / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = libraries / "ld-linux-x86-64.so.2", "--library-path", libraries
    compiler = shlex.join([f"{TOOLS}/bin/x86_64-conda-linux-gnu-g++", f"-specs={TOOLS}/specs"])
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "CXX": compiler, **variables}
    return run(*loader, TOOLS / "bin/python", "-s", HERE / script, *arguments, **variables)


def build_wheel(torches: list[Path], scratch: Path) -> Path:
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", scratch, ROOT)
    (pure,) = scratch.glob("*.whl")
    run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch / "files", pure)
    (files,) = (scratch / "files").iterdir()
    (shims := files / "memwatch/_shim/prebuilt").mkdir()
    for torch in torches:
        shim = on_old_glibc(
            "compile_shim.py", path=[ROOT, torch], MEMWATCH_CACHE_DIR=WORK / "shims"
        )
        print(f"Built {Path(shutil.copy(shim, shims)).name}", flush=True)
    (metadata,) = files.glob("*.dist-info/WHEEL")
    text = metadata.read_text().replace("Purelib: true", "Purelib: false")
    metadata.write_text(text.replace("none-any", "none-linux_x86_64"))
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, files)

    # This gives it its tag, and refuses if a shim needs a newer library than the tag allows.
    run(
        *(sys.executable, "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat"),
        *("--exclude", "libc10*", "--exclude", "libtorch*", "--wheel-dir", scratch / "audited"),
        *scratch.glob("*linux_x86_64.whl"),
        PATH=f"{TOOLS}/bin{os.pathsep}{os.environ['PATH']}",
    )
    (wheel,) = (scratch / "audited").iterdir()
    if (size_bytes := wheel.stat().st_size) > MAX_BYTES:
        sys.exit(f"The wheel has {size_bytes:,} bytes. Take the oldest torch out of torches.txt.")
    return wheel


def try_wheel(wheel: Path, torches: list[Path], scratch: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed := scratch / "installed")
    for torch in torches:
        stand_in = on_old_glibc("compile_stand_in.py", WORK, path=[ROOT, torch])
        outcome = on_old_glibc(
            "job.py",
            path=[installed, torch],
            LD_PRELOAD=stand_in,
            CUDA_VISIBLE_DEVICES="0,1",
            CXX="none",
            MEMWATCH_CACHE_DIR=scratch / "no-cache",
            MEMWATCH_DIR=scratch / "records",
        )
        print(outcome, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, default=ROOT / "dist")
    parser.add_argument("torches", nargs="*", help="versions, or `installed` for this Python's")
    options = parser.parse_args()
    listed = re.sub("#.*", "", (HERE / "torches.txt").read_text("utf-8-sig")).split()
    install_tools()
    own = find_spec("torch")
    torches = [
        Path(str(own and own.origin)).parents[1] if name == "installed" else install_torch(name)
        for name in options.torches or listed
    ]
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        wheel = build_wheel(torches, Path(scratch))
        try_wheel(wheel, torches, Path(scratch))
        options.outdir.mkdir(parents=True, exist_ok=True)
        print(f"Wrote {shutil.copy(wheel, options.outdir)}, of {wheel.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
