"""`memwatch report --json`."""

import json
from dataclasses import asdict
from typing import Any

from memwatch._profile.profile import Profile
from memwatch._report.survey import DeviceView, ProcessView, Survey

_VERSION = 1


def as_json(survey: Survey) -> str:
    processes = [_process(view) for view in survey.processes]
    return json.dumps({"version": _VERSION, "processes": processes, "skipped": survey.skipped})


def _process(view: ProcessView) -> dict[str, Any]:
    return {
        **asdict(view.process),
        "state": view.state,
        "updated_unix_seconds": view.updated_seconds,
        "devices": [_device(device) for device in view.devices],
        "host_history": [sample._asdict() for sample in view.host],
        "oom_reports": [asdict(report) for report in view.ooms],
    }


def _device(view: DeviceView) -> dict[str, Any]:
    return {
        **view.figures,
        **asdict(view.device),
        "leak_bytes_per_second": view.leak_bytes_per_second,
        "modules": [
            {"module": module, "phase": phase, "allocated_bytes": size_bytes}
            for (module, phase), size_bytes in view.modules.items()
        ],
        "peak_kinds": view.peak_kinds,
        "peak": view.peak and _profile(view.peak),
        "grown": view.grown and _profile(view.grown),
        "batch_estimate": view.room and view.room._asdict(),
        "history": [sample._asdict() for sample in view.history],
    }


def _profile(profile: Profile) -> dict[str, Any]:
    when = {name: getattr(profile, name) for name in ("unix_seconds", "step", "phase", "line")}
    return {"total_bytes": profile.total_bytes, **when, "lines": profile.by("line")}
