"""Answers the shim's call on an OOM: prints the verdict, and saves the report."""

import os
import shlex
import sys
import threading
import time
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from traceback import walk_stack

import torch

from memwatch._backends.spaces import find_space
from memwatch._errors import describe, warn, write_stderr
from memwatch._postmortem.command import job_command
from memwatch._postmortem.foreign import Failure, failure_in
from memwatch._postmortem.relaying import final_stderr_identity
from memwatch._record import folder, oom
from memwatch._record.layout import Device, Process
from memwatch._record.oom_text import describe_oom
from memwatch._runtime import counting
from memwatch._runtime.collector import call_with_collection_paused, collection_paused
from memwatch._settings import Settings
from memwatch._shim.library import Library, OomFacts
from memwatch._text import printable
from memwatch._threads import TIMEOUT_SECONDS, call_with_timeout, is_idle, native_lock

_LATEST_KEPT = 4  # reports, besides the first
# An OOM that was caught this soon before the exit may have been the reason for it.
_RECENT_SECONDS = 60
# An OOM this soon after a reported one may be part of the same shortage.
_TOGETHER_SECONDS = 10
# Less than the shim waits for a report that stalls, so that the job's tensors are let go by then.
_DISK_SECONDS = 2


class Reporter:
    def __init__(self, shim: Library, settings: Settings, on_report: Callable[[], None]) -> None:
        self._shim, self._settings, self._on_report = shim, settings, on_report
        self._saved: list[str] = []
        self._last_reported: OomFacts | None = None
        self._report_lock = native_lock()

    def start(self, process: Process, gpus: dict[int, Device]) -> None:
        """Again whenever the process's description changes."""
        self._process, self._gpus = process, gpus
        self._shim.set_oom_reporter(partial(call_with_collection_paused, self._report_now))

    def finish(self) -> None:
        """At exit. The last OOM may have come too soon after another to have been reported."""
        self._shim.set_oom_reporter(None)
        if self._process.pid != os.getpid():
            return
        # The last traceback keeps all of a fatal error's tensors alive.
        self.report_fatal(getattr(sys, "last_value", None))

    def report_fatal(self, error: BaseException | None) -> None:
        """The process is ending, with that error or with none. Safe to repeat."""
        traceback = error.__traceback__ if error is not None else None
        was_fatal = isinstance(error, torch.OutOfMemoryError)
        if not was_fatal and (failure := failure_in(error)):
            if facts := self._shim.read_facts_now(self._gpu_in_use()):
                self._report(facts, traceback, [], {}, lambda: True, failure)
        elif (facts := self._shim.take_unreported_oom()) and not self._was_with_the_last(facts):
            is_recent = time.time() - facts.unix_ns / 1e9 < _RECENT_SECONDS
            if was_fatal or (is_recent and not facts.is_likely_retried):
                self._report(facts, traceback if was_fatal else None, [], {}, lambda: was_fatal)

    def _was_with_the_last(self, facts: OomFacts) -> bool:
        """As when concurrent requests run out together."""
        last = self._last_reported
        if last is None or facts.unix_ns - last.unix_ns > _TOGETHER_SECONDS * 1e9:
            return False
        has_own_thread = facts.is_in_backward or last.is_in_backward
        is_another_thread = facts.thread != last.thread and not has_own_thread
        is_alike = facts.site and (facts.site, facts.tensor_bytes) == (last.site, last.tensor_bytes)
        return bool(facts.device == last.device and (is_another_thread or is_alike))

    def _gpu_in_use(self) -> int:
        read = counting.library().read_snapshot
        current = find_space(None).number
        return max(self._gpus, key=lambda gpu: (read(gpu)[1], gpu == current))

    def _report_now(self) -> None:
        if facts := self._shim.take_reported_oom():
            frames = sys._current_frames()
            # Autograd's threads have no frames, and work for a thread that waits for them.
            callers = [n for n, f in frames.items() if f.f_code.co_name == "_engine_run_backward"]
            caller = callers[0] if facts.is_in_backward and len(callers) == 1 else facts.thread
            frame = frames.get(caller) or frames.get(threading.main_thread().ident or 0)
            stacks = {n: [each.f_code for each, _ in walk_stack(f)] for n, f in frames.items()}
            frames.clear()  # it has this frame too, which would make a cycle
            stopped = [facts.thread]
            # Backward keeps running on other GPUs, and runs CPU nodes on the thread that called it.
            if caller != facts.thread and self._uses_only(facts.device) and is_idle(caller):
                stopped.append(caller)
            self._last_reported = facts
            self._report(facts, frame, stopped, stacks, self._shim.oom_is_waiting)

    def _uses_only(self, gpu: int) -> bool:
        read = counting.library().read_snapshot
        return not any(read(other)[0] > 0 for other in self._gpus if other != gpu)

    def _report(
        self,
        facts: OomFacts,
        start: types.FrameType | types.TracebackType | None,
        stopped: list[int],
        stacks: dict[int, list[types.CodeType]],
        is_fresh: Callable[[], bool],
        failure: Failure | None = None,
    ) -> None:
        if not self._report_lock.acquire(timeout=TIMEOUT_SECONDS):
            return
        try:
            with collection_paused():
                from memwatch._postmortem.examining import examine
                from memwatch._postmortem.facts.gathering import Scene

                gpu, device = facts.device, self._gpus[facts.device]
                # Checked only now, since the job may have stopped waiting during a slow import.
                scene = Scene(start, stopped, is_fresh(), stacks, failure)
                if report := examine(
                    facts, scene, self._process, device, self._settings.record_dir
                ):
                    # Before saving, which may hang.
                    _print_lines([*describe_oom(report, "summary"), *_plan_for(report)])
                    self._save(replace(report, printed_to=final_stderr_identity()), gpu)
        except Exception as error:
            warn(f"Cannot report the OOM. {describe(error)}")
        finally:
            self._report_lock.release()

    def _save(self, report: oom.OomReport, gpu: int) -> None:
        settings = self._settings
        name = f"{self._process.process_uid}-{gpu}-{report.number}{oom.SUFFIX}"
        self._saved.append(name)
        stale = self._saved.pop(1) if len(self._saved) > 1 + _LATEST_KEPT else None
        saved_in: Path | None = None
        for place in filter(None, (settings.record_dir, settings.report_dir)):
            try:
                call_with_timeout(
                    partial(_store, place, name, oom.encode(report), stale), _DISK_SECONDS
                )
                saved_in = place
            except OSError as error:
                warn(f"Cannot save the OOM report in {place} ({error.strerror}).")
        self._on_report()
        if saved_in:
            _print_lines([f"More: memwatch report --dir {printable(shlex.quote(str(saved_in)))}"])


def _plan_for(report: oom.OomReport) -> list[str]:
    """It is not saved, since a command may have a password in it."""
    if report.verdict != "too large":
        return []
    command = f"memwatch plan -- {job_command()}"
    return [printable(f"Plan: if the job has a DataLoader, see what would fit with {command}")]


def _store(place: Path, name: str, data: bytes, stale: str | None) -> None:
    if stale:
        with suppress(OSError):
            (place / stale).unlink()
    folder.write_atomically(place / name, data, counting.library().create_file)


def _print_lines(lines: list[str]) -> None:
    """In one write, so that ranks' lines do not mix."""
    write_stderr("".join(f"[memwatch] {line}\n" for line in lines))
