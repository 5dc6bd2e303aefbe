"""Starts memwatch in one fork for each of many limits, and prints a line of JSON for each.

The argument is "enable", or "variable" for what MEMWATCH=1 does once torch has been imported.
"""

import ctypes
import json
import os
import resource
import sys
import traceback
from pathlib import Path

import torch

import memwatch._hook

MiB = 1 << 20
NOBODY = 65534
CAPABILITY_VERSION_3 = 0x20080522


def start():
    if sys.argv[1] == "enable":
        return memwatch.enable()
    os.environ["MEMWATCH"] = "1"
    return memwatch._hook.arm()


def give_up_roots_exemption():
    """The limit on processes applies neither to root nor to a process with root's capabilities."""
    os.setresuid(NOBODY, 0, 0)
    header, none = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def run_job(name, room):
    kind, used = getattr(resource, f"RLIMIT_{name}"), 0
    if name == "AS":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if name == "NPROC" and os.getuid() == 0:
        give_up_roots_exemption()
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (used + room, limits[1]))
    try:
        result = start()
    finally:
        resource.setrlimit(kind, limits)
    assert torch.nn.Linear(2, 3)(torch.ones(2)).shape == (3,)
    return {None: 0, True: 0, False: 10}[result]


def attempt(name, room):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(writing, 2)
            os.closerange(3, 100)
            os._exit(run_job(name, room))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    with open(reading) as stderr:
        said = stderr.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    print(json.dumps([name, room, status, said]), flush=True)


for mib in (0, 1, 2, 4, 8, 12, 16, 24, 32, 64, 72, 80, 88, 96, 136, 160, 1024):
    attempt("AS", mib * MiB)
for descriptors in (0, 3, 4, 5, 6, 64):
    attempt("NOFILE", descriptors)
for processes in (0, 2, 3, 4):
    attempt("NPROC", processes)
