"""What a process turns out to be after it has imported torch: a rank, or a data worker."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from memwatch._errors import reraise_if_from_job


def on_rank_known(report: Callable[[int], None]) -> None:
    """Calls `report` whenever torch.distributed is initialised, and now if it is already."""
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    # Not init_process_group, which libraries import by name before a late enable().
    set_default_group = c10d._update_default_pg

    @functools.wraps(set_default_group)
    def reporting(*args: Any, **kwargs: Any) -> None:
        set_default_group(*args, **kwargs)
        report_if_known()

    def report_if_known() -> None:
        try:
            if c10d.is_initialized():
                report(c10d.get_rank())
        except Exception as error:
            reraise_if_from_job(error)

    c10d._update_default_pg = reporting
    report_if_known()


def is_being_spawned() -> bool:
    """True while multiprocessing loads a new process's code, before it has said what to run."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and getattr(module.current_process(), "_inheriting", False)


def around_spawned_work(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Calls the two around this spawned process's target, unless it is a DataLoader worker."""
    base = sys.modules["multiprocessing.process"].BaseProcess
    bootstrap = base._bootstrap

    @functools.wraps(bootstrap)
    def bootstrapping(process: Any, *args: Any, **kwargs: Any) -> Any:
        base._bootstrap = bootstrap  # this process's own children are forks like any other
        if getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop":
            return bootstrap(process, *args, **kwargs)
        before()
        try:
            return bootstrap(process, *args, **kwargs)
        finally:
            after()

    base._bootstrap = bootstrapping
