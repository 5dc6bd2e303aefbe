"""Ends that skip Python's exit handlers."""

import json
import signal
import sys

import pytest

from memwatch._record import ending
from memwatch._record.layout import BadRecordError

START = """
import os, sys, time, torch
from pathlib import Path
from memwatch._record.reader import read_folder
kept = torch.empty(9)
while not any(e.record.figures for e in read_folder(Path("records")).entries
              if e.record.process.pid == os.getpid()):
    time.sleep(0.05)
"""


def ends_in(python):
    processes = json.loads(python.run("-m", "memwatch", "report", "--json").stdout)["processes"]
    return sorted((p["state"], *filter(None, (p["ending"] or {}).values())) for p in processes)


@pytest.mark.parametrize(
    ("code", "status", "end"),
    [
        ("os.execvp('sh', ['sh', '-c', 'exit 4'])", 4, ("exited", "exec")),
        ("os.fork() and os._exit(0)\nos.setsid()", 0, ("exited", "os._exit")),
        ("class A: leave = os._exit\nA().leave(5)", 5, ("exited", "os._exit")),
        ("import pickle; pickle.loads(pickle.dumps(os._exit))(6)", 6, ("exited", "os._exit")),
        (
            "try: os.execvp('no-such', ['x'])\nexcept FileNotFoundError: os.kill(os.getpid(), 9)",
            -9,
            ("killed",),
        ),
    ],
    ids=["exec", "daemon", "attribute", "pickled", "failed_exec"],
)
def test_a_job_that_leaves_by_itself_is_not_called_killed(python, code, status, end):
    assert python.run_code(START + code, status, MEMWATCH=1).stderr == ""
    assert ends_in(python) == [end]


def test_a_watched_parent_tells_sigterm_from_sigkill_and_no_handler_is_touched(python):
    child = f"{START}import signal; print(signal.getsignal(15).name); time.sleep(99)"
    code = f"""{START}import subprocess
for number in (9, 15):
    child = subprocess.Popen([{sys.executable!r}, "-c", {child!r}], stdout=subprocess.PIPE)
    assert child.stdout.readline() == b"SIG_DFL\\n"
    child.send_signal(number)
    assert child.wait() == -number
"""
    python.run_code(code, MEMWATCH=1)
    assert ends_in(python) == [
        ("exited",),
        ("killed", "signal", "SIGKILL"),
        ("killed", "signal", "SIGTERM"),
    ]
    assert f"Ended by {signal.SIGTERM.name} at" in python.run("-m", "memwatch", "report").stdout


def test_version_1_is_read_and_a_damaged_or_foreign_note_is_refused(tmp_path):
    path = tmp_path / "a.ending"
    text = '{"format": "memwatch-ending", "version": 1, "cause": "signal", "signal": "SIGTERM"}'
    path.write_text(text)
    owner = path.stat().st_uid
    assert ending.read_ending(path, owner) == ending.Ending("signal", "SIGTERM")
    with pytest.raises(BadRecordError, match="same user's"):
        ending.read_ending(path, owner + 1)
    for damaged in ("", "[]", text[:-9], text.replace('"SIGTERM"', "7"), text.replace("1", "2")):
        path.write_text(damaged)
        with pytest.raises(BadRecordError):
            ending.read_ending(path, owner)
