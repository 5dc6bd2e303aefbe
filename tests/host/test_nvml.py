"""Drivers that the stand-in does not play: MIG, refusals, a hang, and none at all."""

import threading
from types import SimpleNamespace

import pynvml
import pytest

from memwatch._host.nvml import Gpu, Nvml
from tests.support import eventually


def refuse(*arguments, **options):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)


@pytest.fixture
def driver(monkeypatch):
    def change(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    change(
        Init=lambda: None,
        DeviceGetCount=lambda: 2,
        DeviceGetHandleByIndex=lambda index: f"GPU-{index}",
        DeviceGetHandleByUUID=lambda uuid: uuid if uuid == "MIG-x" else refuse(),
        DeviceGetUUID=lambda handle: handle,
        DeviceGetMigMode=refuse,
        DeviceGetMemoryInfo=lambda handle, version=1: SimpleNamespace(used=1, free=2, total=4),
        DeviceGetComputeRunningProcesses=lambda handle: [SimpleNamespace(pid=7, usedGpuMemory=1)],
    )
    return change


def uuids(gpus):
    return [gpu.uuid for gpu in gpus]


def test_a_mig_instance_is_found_by_uuid_and_its_parent_is_left_out(driver):
    driver(DeviceGetMigMode=lambda handle: [int(handle == "GPU-1")] * 2)
    assert uuids(Nvml()(["GPU-x", "GPU-unknown"])) == ["GPU-0", "GPU-x"]


def test_a_gpu_that_refuses_costs_no_other(driver):
    driver(DeviceGetHandleByIndex=lambda index: refuse() if index == 0 else "GPU-1")
    assert uuids(Nvml()([])) == ["GPU-1"]


def test_a_refused_list_of_processes_costs_only_that(driver):
    driver(DeviceGetComputeRunningProcesses=refuse)
    assert Nvml()([])[0] == Gpu("GPU-0", 1, 2, 4, ())


def test_a_driver_that_comes_late_is_found(driver):
    nvml = Nvml()
    driver(Init=refuse)
    assert nvml([]) is None
    driver(Init=lambda: None)
    assert len(nvml([])) == 2


def test_a_driver_that_hangs_is_asked_once_and_waited_for_once(driver):
    nvml, woken, calls = Nvml(timeout_seconds=0.05), threading.Event(), []
    driver(DeviceGetCount=lambda: calls.append(1) or (woken.wait() and 2))
    assert [nvml([]) for _ in range(5)] == [None] * 5
    assert eventually(lambda: calls) == [1]
    woken.set()
    assert len(eventually(lambda: nvml([]))) == 2
