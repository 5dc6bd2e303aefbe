import copy
import dataclasses
import json

import numpy
import pytest
import torch

import memwatch
from memwatch._record.statistics import SNAPSHOT_NAMES
from tests.support import MiB, assert_agrees_with_torch, block


def test_a_snapshot_has_a_field_for_each_statistic():
    names = [field.name for field in dataclasses.fields(memwatch.Snapshot)]
    assert names == ["device", *SNAPSHOT_NAMES, "modules"]


def test_a_snapshot_and_a_difference_print_readably():
    before = memwatch.Snapshot(device="cuda:0", allocated_bytes=3 * MiB, reserved_bytes=0, ooms=0)
    after = dataclasses.replace(before, allocated_bytes=MiB, reserved_bytes=2048 * MiB, ooms=2)
    assert str(after) == (
        "cuda:0: 1.00 MiB allocated (peak unknown), 2.00 GiB reserved (peak unknown), 2 OOMs"
    )
    assert str(after - before).startswith("cuda:0: -2.00 MiB allocated (peak unknown), +2.00 GiB")


def test_snapshots_of_two_devices_cannot_be_subtracted():
    with pytest.raises(memwatch.MemwatchError, match="of cpu from one of cuda:0"):
        memwatch.Snapshot(device="cuda:0") - memwatch.Snapshot(device="cpu")


@pytest.mark.job
class TestOnTheCpu:
    def test_tensors_from_before_counting_began_are_left_out(self):
        older = block(8, "cpu")
        before = memwatch.snapshot("cpu")
        del older
        assert memwatch.snapshot("cpu") == before

    def test_memory_that_torch_did_not_allocate_is_left_out(self):
        before = memwatch.snapshot("cpu")
        kept = torch.from_numpy(numpy.zeros(MiB))
        assert memwatch.snapshot(kept.device) == before

    @pytest.mark.parametrize("way", ["deepcopy", "storage", "load", "resize"])
    def test_every_way_of_making_a_storage_is_counted(self, way, tmp_path):
        original = block(4, "cpu")
        torch.save(original, tmp_path / "saved")
        make = {
            "deepcopy": lambda: copy.deepcopy(original),
            "storage": lambda: torch.UntypedStorage(4 * MiB),
            "load": lambda: torch.load(tmp_path / "saved"),
            "resize": lambda: torch.empty(1, dtype=torch.uint8).resize_(4 * MiB),
        }[way]
        before = memwatch.snapshot("cpu")
        kept = make()
        assert (memwatch.snapshot("cpu") - before).allocated_bytes == 4 * MiB
        del kept
        assert (memwatch.snapshot("cpu") - before).allocated_bytes == 0

    def test_mkldnn_works_and_gives_the_same_result(self):
        convolution, batch = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
        with torch.no_grad():
            expected, older = convolution(batch), batch.to_mkldnn()
            before = memwatch.snapshot("cpu")
            assert torch.equal(convolution(batch), expected)
            assert torch.equal(batch.to_mkldnn().to_dense(), older.to_dense())
        del older
        change = memwatch.snapshot("cpu") - before
        assert change.allocated_bytes == 0 < change.peak_allocated_bytes

    @pytest.mark.parametrize("name", ["gpu", "meta", "cuda:x", "cuda:-1", "", -1, 1.5, True, [0]])
    def test_a_name_that_is_no_device_is_refused(self, name):
        with pytest.raises(memwatch.MemwatchError, match="is not a device that memwatch counts"):
            memwatch.snapshot(name)

    @pytest.mark.parametrize("name", ["cuda:99", 256])
    def test_a_gpu_that_is_not_there_is_refused(self, name):
        with pytest.raises(memwatch.MemwatchError, match=f"There is no device {name!r}"):
            memwatch.snapshot(name)


@pytest.mark.job(MEMWATCH="1")
class TestOnCuda:
    def test_sizes_are_those_of_blocks_not_of_requests(self, cuda):
        kept = [torch.empty(size, dtype=torch.uint8, device=cuda) for size in (1, 19 * MiB + 7)]
        assert memwatch.snapshot().allocated_bytes == 512 + 20 * MiB > sum(map(len, kept))
        assert_agrees_with_torch(cuda)

    def test_resetting_torchs_figures_leaves_memwatchs(self, cuda):
        block(64, cuda)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        snapshot = memwatch.snapshot()
        assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == 0
        assert snapshot.peak_allocated_bytes == snapshot.peak_reserved_bytes == 64 * MiB
        assert snapshot.allocations == 1

    def test_resetting_memwatchs_peaks_leaves_torchs(self, cuda):
        block(64, cuda)
        torch.cuda.empty_cache()
        memwatch.reset_peaks()
        with memwatch.scope("nothing"):
            assert memwatch.snapshot().peak_reserved_bytes == 0
        assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == 64 * MiB

    def test_the_cpu_can_be_asked_about_too(self, cuda):
        before = memwatch.snapshot("cpu")
        kept = block(2, "cpu"), block(4, cuda)
        assert (memwatch.snapshot("cpu") - before).allocated_bytes == len(kept[0])
        assert memwatch.snapshot().allocated_bytes == len(kept[1])


@pytest.mark.stand_in
@pytest.mark.job(MEMWATCH="1")
class TestOnTwoDevices:
    def test_a_device_can_be_named_in_every_way(self):
        kept = block(2, "cuda:1")
        for name in (1, numpy.int64(1), "cuda:1", " CUDA:1 ", kept.device):
            snapshot = memwatch.snapshot(name)
            assert (snapshot.device, snapshot.allocated_bytes) == ("cuda:1", 2 * MiB)

    def test_no_index_follows_the_current_device(self):
        for index in (0, 1, 0):
            torch.cuda.set_device(index)
            for name in (None, "cuda", torch.device("cuda")):
                assert memwatch.snapshot(name).device == f"cuda:{index}"

    def test_a_reset_covers_the_named_device_or_else_all(self):
        block(2, "cuda:0"), block(4, "cuda:1")
        memwatch.reset_peaks(0)
        assert [memwatch.snapshot(i).peak_allocated_bytes for i in (0, 1)] == [0, 4 * MiB]
        memwatch.reset_peaks()
        assert memwatch.snapshot(1).peak_allocated_bytes == 0


@pytest.mark.job
def test_as_dict_has_every_field_and_a_scope_has_its_whole_peak(device):
    memwatch.snapshot(device)
    _kept = block(4, device)
    with memwatch.scope(device=device) as inner:
        block(2, device)
    block(16, device)
    assert (inner.peak_allocated_bytes, inner.peak_increase_bytes) == (6 * MiB, 2 * MiB)
    snapshot = memwatch.snapshot(device)
    assert memwatch.Snapshot(**json.loads(json.dumps(snapshot.as_dict()))) == snapshot
