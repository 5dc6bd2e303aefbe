"""What memwatch costs a running job, beside plain torch and the other tools.

It needs a GPU with about 55 GiB at the default number of sets, torchvision and transformers.
"""

import argparse
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from comparison import Environment, Sets, Times, measure, ratio, show, started, warm_up

from memwatch._shim import sources, toolchain

# Each with its share of the time.
ALLOCATIONS = {"pair": 0.1, "pair_8_threads": 0.2, "empty": 0.1}
STEPS = {"resnet50_step": 1, "gpt2_step": 1, "decoding": 1, "varying_shapes": 1}
AGES = ["a_million_live_tensors", "ten_thousand_graph_pools"]
WORKLOADS = [*ALLOCATIONS, *STEPS, "gpu_bound_step", "read_figures", *AGES]
MODES = ["off", "exact"]
TOOLS = ["history", "rmm", "profiler", "memtracker"]
PLAIN, CONTROL, WATCHED = "plain", "plain again, as a control", "MEMWATCH=1"


def build_pair(folder: str) -> str:
    headers = toolchain.find_torch_headers(), *toolchain.find_cuda_headers()
    command = [
        *(*toolchain.find_compiler(), "-std=c++20", "-O2", "-shared", "-fPIC"),
        *(f"-isystem{path}" for path in headers),
        *(Path(__file__).with_name("pair.cpp"), "-o", f"{folder}/pair.so"),
        *(f"-L{sources.TORCH_DIR}/lib", "-lc10", "-lc10_cuda"),
    ]
    subprocess.run(command, check=True)
    return f"{folder}/pair.so"


def other_tools(device: str, wanted: list[str]) -> dict[str, Environment]:
    tools = {"torch.profiler": "profiler", "MemTracker": "memtracker"}
    if device == "cuda":
        tools["torch's memory history"] = "history"
        if find_spec("rmm"):
            tools["RMM with statistics"] = "rmm"
        else:
            print("RMM is left out, since the rmm package is not installed.")
    return {name: {"PEER": peer} for name, peer in tools.items() if peer in wanted}


def measure_all(
    sets: Sets, wanted: list[str], seconds: float, few: int
) -> Iterator[tuple[str, dict[str, Times]]]:
    # The processes grow once. Each later growth would be sampled four times as long as the last.
    for workload in filter(wanted.__contains__, STEPS):
        warm_up(sets, workload)
    for workload, share in (ALLOCATIONS | STEPS).items():
        if workload in wanted:
            cores = 8 if workload == "pair_8_threads" else 1
            yield workload, measure(sets, workload, share * seconds, cores)
    names = [name for name in (PLAIN, CONTROL, WATCHED) if name in sets[0]]
    main_sets = [{name: members[name] for name in names} for members in sets]
    if "gpu_bound_step" in wanted:
        pooled: dict[str, Times] = defaultdict(list)
        for members in main_sets[:5]:  # one at a time, since each process takes 6 GiB
            for name, times in measure([members], "gpu_bound_step", seconds / 12).items():
                pooled[name] += times
        yield "gpu_bound_step", pooled
    if "read_figures" in wanted:
        yield "read_figures", measure(main_sets, "read_figures", seconds / 30)
    # The driver makes one process's pools at a time, so only a few sets get them.
    for age, aged in zip(AGES, (main_sets, main_sets[:few]), strict=True):
        if age in wanted:
            yield f"empty, after {age}", measure(aged, age, seconds / 10)
            yield f"pair, after {age}", measure(aged, "pair", seconds / 10)


def show_result(title: str, times: dict[str, Times]) -> None:
    show(title, times)
    if title == "read_figures":
        print(f"  memory_allocated() over snapshot(): {ratio(times[PLAIN], times[WATCHED])}")


def main(options: argparse.Namespace, scratch: str, records: str) -> None:
    wanted = options.only or (WORKLOADS if options.device == "cuda" else ["empty", *STEPS])
    common = {"DEVICE": options.device}
    if options.device == "cuda":
        common["PAIR_LIBRARY"] = build_pair(scratch)
    if options.malloc_async:
        common["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    watched = {"MEMWATCH": "1", "MEMWATCH_DIR": records, "MEMWATCH_DEVICES": options.device}
    main_variants = {PLAIN: {}, WATCHED: watched}
    if options.control:
        main_variants[CONTROL] = {}
    for mode in options.modes:
        main_variants[f"MEMWATCH_PROFILE={mode}"] = watched | {"MEMWATCH_PROFILE": mode}
    costly = {"timeline": watched | {"MEMWATCH_TIMELINE": scratch}}
    costly |= other_tools(options.device, options.tools)
    print(f"torch {torch.__version__}, on {options.device}", flush=True)

    pooled: dict[str, dict[str, Times]] = defaultdict(lambda: defaultdict(list))
    for number in range(1, options.rounds + 1):
        print(f"\nAfter round {number} of {options.rounds}, with all sets so far:", flush=True)
        with started(main_variants, options.sets, costly, options.other_sets, common) as sets:
            for title, times in measure_all(sets, wanted, options.seconds, options.other_sets or 1):
                for name, own in times.items():
                    pooled[title][name] += own
                show_result(title, pooled[title])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=5, help="of processes")
    parser.add_argument("--other-sets", type=int, default=2, help="that have the other tools too")
    parser.add_argument("--rounds", type=int, default=3, help="of fresh sets, to narrow the spread")
    parser.add_argument("--seconds", type=float, default=50, help="for each step in each round")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS)
    parser.add_argument("--control", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES, help="of profile")
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS)
    parser.add_argument("--malloc-async", action="store_true", help="for every variant")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir="/dev/shm") as records,
    ):
        main(parser.parse_args(), scratch, records)
