"""The figures that need both a record and the driver."""

from dataclasses import replace

import pytest

from memwatch._host import joining
from memwatch._host.nvml import Gpu, UnreadableGpu
from memwatch._record.layout import Record
from memwatch._record.reader import Entry
from tests.support import GPU0, PROCESS


@pytest.fixture
def proc(monkeypatch):
    """The exporter's /proc, as {pid: (the process's own pid, its start)}, on the host."""
    table = {}
    monkeypatch.setattr(joining.processes, "identify", table.get)
    monkeypatch.setattr(joining.processes, "in_host_pid_namespace", lambda: True)
    return table


@pytest.fixture
def container(proc, monkeypatch):
    monkeypatch.setattr(joining.processes, "in_host_pid_namespace", lambda: False)
    return proc


def job(pid, start, alive=True, **figures):
    figures = {"reserved_bytes": 300, "recent_peak_allocated_bytes": 200} | figures
    process = replace(PROCESS, pid=pid, start_ticks=start)
    return Entry(Record(process, 0, True, {GPU0: figures}), alive, 0)


def join(jobs, listed=(), used=900):
    return joining.join(jobs, lambda uuids: [Gpu(GPU0.uuid, used, 1000 - used, 1000, listed)])


def column(host, name):
    return [row.figures.get(name) for row in host.rows]


def test_headroom_is_what_is_reserved_or_free_above_the_recent_peak(proc):
    jobs = [job(1, 1), job(2, 2, limit_bytes=350), job(3, 3, limit_bytes=150), job(4, 4, False)]
    host = join(jobs)
    assert column(host, "headroom_bytes") == [200, 150, -50, None]
    assert host.unattributed_bytes == {GPU0.uuid: 0}


def test_the_pools_of_a_job_of_an_earlier_release_are_no_headroom(proc):
    pools = {"graph_pool_bytes": 60, "graph_pool_requested_bytes": 10, "user_pool_bytes": 30}
    host = join([job(1, 1, **pools), job(2, 2, **pools, committed_bytes=250)])
    assert column(host, "headroom_bytes") == [120, 150]


def test_processes_in_containers_are_told_apart_though_each_is_pid_1(proc):
    proc.update({501: (1, 10), 502: (1, 20)})
    host = join([job(1, 20), job(1, 10)], ((501, 400), (502, 500)))
    assert column(host, "driver_bytes") == [500, 400]


def test_processes_that_cannot_be_told_apart_are_charged_nothing(proc):
    proc.update({501: (1, 10), 502: (1, 10)})
    assert column(join([job(1, 10)], ((501, 400), (502, 500))), "driver_bytes") == [None]
    assert column(join([job(1, 10)] * 2, ((501, 400),)), "driver_bytes") == [None, None]


def test_a_reused_pid_is_not_the_records_process(proc):
    proc[7] = (7, 99)
    assert column(join([job(7, 10)], ((7, 400),)), "driver_bytes") == [None]


def test_a_driver_that_lists_the_containers_own_pids_is_believed(container):
    container.update({7: (7, 10), 8: (8, 20)})
    assert column(join([job(7, 10), job(8, 20)], ((7, 400), (8, 500))), "driver_bytes") == [
        400,
        500,
    ]


def test_a_host_pid_is_not_taken_for_a_containers_and_costs_only_that_series(container):
    container.update({7: (7, 10), 8: (8, 20)})
    host = join([job(7, 10), job(8, 20)], ((7, 400), (9001, 500)))
    assert column(host, "driver_bytes") == [None, None]
    assert column(host, "headroom_bytes") == [200, 200]
    assert host.unattributed_bytes == {GPU0.uuid: 300}


def test_a_process_that_is_alone_on_its_gpu_needs_no_pid(container):
    container[7] = (7, 10)
    assert column(join([job(7, 10)], ((9001, 900),)), "driver_bytes") == [900]
    assert column(join([job(8, 20)], ((9001, 900),)), "driver_bytes") == [None]


@pytest.mark.parametrize(("listed", "used"), [((), 100), (((7, 100),), 900)])
def test_nothing_is_derived_from_a_pool_that_is_asleep(proc, listed, used):
    proc[7] = (7, 10)
    host = join([job(7, 10)], listed, used)
    assert (column(host, "headroom_bytes"), host.unattributed_bytes) == ([None], {})


def test_a_gpu_with_no_memory_figures_is_listed_apart(proc):
    lost = UnreadableGpu(GPU0.uuid, 0, "lost")
    host = joining.join([job(7, 10)], lambda uuids: [lost])
    assert (host.gpus, host.unreadable_gpus, column(host, "headroom_bytes")) == ([], [lost], [None])
