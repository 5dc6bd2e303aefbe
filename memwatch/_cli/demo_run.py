"""Runs the demo's job under memwatch, and shows what memwatch saw."""

import os
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import memwatch
from memwatch._backends.spaces import CPU, find_space
from memwatch._cli.demo_model import Training
from memwatch._cli.terminal import make_console
from memwatch._exporter.server import serving
from memwatch._host.nvml import Nvml
from memwatch._report.page import write_page
from memwatch._report.survey import survey
from memwatch._settings import DEFAULT_HOST, DEFAULT_PORT, current_settings
from memwatch._sizes import format_size
from memwatch._table import Column, Table

_FIGURES = {
    "allocated": ("allocated_bytes", "memory_allocated"),
    "reserved": ("reserved_bytes", "memory_reserved"),
    "peak allocated": ("peak_allocated_bytes", "max_memory_allocated"),
    "peak reserved": ("peak_reserved_bytes", "max_memory_reserved"),
}
_METRICS_AGE_SECONDS = 0.1


def run_demo(steps: int, port: int | None, output: Path) -> None:
    console = make_console()
    _, device, backend = find_space(None if torch.accelerator.is_available() else CPU.name)
    os.environ["MEMWATCH_DEVICES"] = backend.name
    os.environ["MEMWATCH_PROFILE"] = "exact"
    os.environ.setdefault("MEMWATCH_JOB", "memwatch-demo")
    with console.status("Loading the shim (the first run compiles it)"):
        backend.start()  # unlike a job, the demo is pointless without it
    memwatch.enable()

    with ExitStack() as stack:
        url = _start_server(stack, port)
        training = Training(device, is_small=backend.is_on_host)
        parameters = sum(parameter.numel() for parameter in training.model.parameters())
        console.print(f"Training a transformer of {parameters:,} parameters on {device}.")
        console.print(f"Live metrics: {url}\n")
        with memwatch.timeline(output / "timeline.pftrace") as timeline:
            phases, losses = _train(console, training, device, steps)
        console.print(f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
        console.print(
            f"\nmemwatch.profile(at='peak')\n{memwatch.profile(device, at='peak')}", soft_wrap=True
        )
        console.print(_phase_table(phases))
        time.sleep(2 * _METRICS_AGE_SECONDS)
        console.print(_figure_table(memwatch.snapshot(device), _scrape(url, device)))
    found = survey([current_settings().record_dir], Nvml(), time.time())
    found.processes = [view for view in found.processes if view.process.pid == os.getpid()]
    for view in (view for process in found.processes for view in process.devices):
        view.peak = memwatch.profile(device, at="peak")  # its file may be a moment behind
        view.peak_kinds = view.peak.by("kind")
    write_page(found, output / "report.html")
    console.print(f"The timeline, for ui.perfetto.dev: {timeline.path}", soft_wrap=True)
    console.print(f"The report, with a flame graph: {output / 'report.html'}", soft_wrap=True)
    console.print("Next: run your own job with MEMWATCH=1, and then `memwatch report`.")


def _start_server(stack: ExitStack, port: int | None) -> str:
    folder = current_settings().record_dir
    if port is None:
        try:
            return stack.enter_context(serving(folder, DEFAULT_HOST, DEFAULT_PORT))
        except memwatch.MemwatchError:
            port = 0
    return stack.enter_context(serving(folder, DEFAULT_HOST, port))


def _train(
    console: Console, training: Training, device: str, steps: int
) -> tuple[list[memwatch.scope], list[float]]:
    phases = [memwatch.scope(name, device=device) for name in ("forward", "backward", "optimizer")]
    forward, backward, optimizer = phases
    losses = []
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=steps)
        for _ in range(steps):
            with forward:
                loss = training.forward()
            with backward:
                loss.backward()  # type: ignore[no-untyped-call]
            with optimizer:
                training.update()
            losses.append(loss.item())
            now = memwatch.snapshot(device)
            status = (
                f"loss {losses[-1]:.2f}  allocated {format_size(now.allocated_bytes)}  "
                f"peak {format_size(now.peak_allocated_bytes)}"
            )
            progress.update(task, advance=1, description=status)
    return phases, losses


def _scrape(url: str, device: str) -> dict[str, int]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=30) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    ours = {"pid": str(os.getpid()), "device": device}
    samples = [s for family in families for s in family.samples if ours.items() <= s.labels.items()]
    # An ended process, or one in another container, may have had the same PID.
    running = {s.labels["process_uid"] for s in samples if s.name.endswith("_up") and s.value}
    return {s.name: int(s.value) for s in samples if s.labels["process_uid"] in running}


def _drawn(titles: list[str], rows: list[list[str]]) -> str:
    columns = [Column(titles[0]), *(Column(title, is_number=True) for title in titles[1:])]
    return "\n".join(["", *Table(columns, rows).lines(indent=2), ""])


def _phase_table(phases: list[memwatch.scope]) -> str:
    rows = []
    for phase in phases:
        sizes = phase.peak_increase_bytes, phase.retained_bytes
        rows.append([phase.name, *(format_size(size, signed=True) for size in sizes)])
    return _drawn(["Last step, by scope", "peak increase", "retained"], rows)


def _figure_table(snapshot: memwatch.Snapshot, scraped: dict[str, int]) -> str:
    titles, rows = [f"Bytes on {snapshot.device}", "snapshot()", "/metrics"], []
    backend = find_space(snapshot.device).backend
    if not backend.is_on_host:  # torch keeps no counters for the CPU
        titles.append("torch")
    for label, (name, torchs_name) in _FIGURES.items():
        values = [getattr(snapshot, name), scraped.get(f"memwatch_{name}")]
        if not backend.is_on_host:
            ask_torch = getattr(torch.get_device_module(backend.name), torchs_name)
            values.append(ask_torch(snapshot.device))
        rows.append([label, *("missing" if value is None else f"{value:,}" for value in values)])
    return _drawn(titles, rows)
