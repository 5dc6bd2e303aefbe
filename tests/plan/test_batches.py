"""Batches of any form are cut down and stretched."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from transformers.tokenization_utils_base import BatchEncoding

from memwatch._plan.messages import Shape
from memwatch._probe import loaders
from memwatch._probe.batches import Samples, tensors_in
from tests.plan.jobs import pad

Pair = namedtuple("Pair", "inputs labels")


@dataclass(frozen=True)
class Fields:
    inputs: torch.Tensor
    labels: torch.Tensor


def whole(*shape):
    return torch.full(shape, 7)


def shapes_in(batch):
    return [tuple(tensor.shape) for tensor in tensors_in(batch)]


@pytest.mark.parametrize(
    "hold", [list, tuple, Pair._make, lambda t: Fields(*t), lambda t: {"a": {"b": t[0]}, "c": t[1]}]
)
@pytest.mark.parametrize("size", [2, 4])
def test_a_batch_keeps_its_containers(hold, size):
    batch = hold([whole(size, 40), whole(size)])
    made = Samples([batch], [size], False).make(Shape(5, 16))
    assert type(made) is type(batch)
    assert shapes_in(made) == [(5, 16), (5,)]
    assert shapes_in(batch) == [(size, 40), (size,)]


@pytest.mark.parametrize(
    ("batch", "length", "expected"),
    [
        ([torch.ones(4, 3, 9, 9), whole(4, 9, 9)], None, [(2, 3, 9, 9), (2, 9, 9)]),
        ([whole(4, 40), whole(4, 20)], 40, [(2, 16), (2, 8)]),
        ([whole(40, 4)], 40, [(16, 2)]),
        (
            [whole(4, 40), torch.ones(4, 40, 5), whole(4, 1, 40, 40)],
            40,
            [(2, 16), (2, 16, 5), (2, 1, 16, 16)],
        ),
        ([torch.ones(8, 5), whole(4), torch.tensor(1.0)], None, [(4, 5), (2,), ()]),
        (
            [[torch.ones(3, 9, 9)] * 4, [{"boxes": torch.ones(6, 5)}] * 4],
            None,
            [(3, 9, 9)] * 2 + [(6, 5)] * 2,
        ),
    ],
    ids=["masks", "two lengths", "sequence first", "alongside", "two views", "lists of samples"],
)
def test_which_axes_are_resized(batch, length, expected):
    samples = Samples([batch], [4], False)
    assert samples.shape == (4, length)
    assert shapes_in(samples.make(Shape(2, length and 16))) == expected


def test_containers_in_attributes_are_resized():
    batch = SimpleNamespace(inputs={"rows": [torch.ones(8, 5)]}, ids=whole(8))
    made = Samples([batch], [], False).make(Shape(3))
    assert (made.inputs["rows"][0].shape, made.ids.shape) == ((3, 5), (3,))
    assert batch.inputs["rows"][0].shape == (8, 5)


@pytest.mark.parametrize("classes", [3, 4])
def test_a_first_tensor_that_is_not_batched_does_not_give_the_size(classes):
    samples = Samples([[torch.ones(classes), torch.ones(64, 16)]], [], False)
    assert "taken to be 64" in samples.guesses[0]
    assert shapes_in(samples.make(Shape(128))) == [(classes,), (128, 16)]


def test_a_tokenizers_output_keeps_its_padding_and_its_positions():
    batches = [BatchEncoding(pad(lengths)) for lengths in ([20, 20, 9], [50, 50, 25], [30, 9, 9])]
    for batch in batches:
        batch["position_ids"] = torch.arange(batch.labels.shape[1]).expand(3, -1)
    samples = Samples(batches, [3] * len(batches), False)
    assert (samples.shape, samples.lengths) == ((3, 50), (20, 50, 30))
    for length in (10, 200):
        made = samples.make(Shape(2, length))
        assert made.attention_mask.sum(1).tolist() == [length // 2, length]
        assert made.position_ids.tolist() == [[*range(length)]] * 2


def test_vectors_have_a_length_if_it_varies_or_is_asked_for():
    fixed, other = torch.ones(4, 80, 30), torch.ones(4, 80, 50)
    assert Samples([fixed], [4], False).length is None
    assert Samples([fixed], [4], True).length == 80
    assert Samples([fixed, other], [4, 4], False).make(Shape(2, 16)).shape == (2, 80, 16)


@pytest.mark.parametrize("sizes", [[64, 32, 8, 64], []], ids=["a sampler's", "whole batches"])
def test_buckets_are_planned_for_a_shape_that_the_job_makes(sizes):
    batches = [whole(64, 16), whole(32, 32), whole(8, 128), whole(64, 16)]
    samples = Samples(batches, sizes, False)
    assert samples.shape == (8, 128)
    assert "The one of 8 holds most" in samples.guesses[-1]


def test_a_short_last_batch_gives_its_length_and_not_its_size():
    assert Samples([whole(32, 20), whole(30, 90)], [32, 30], False).shape == (32, 90)


def test_the_length_is_the_longest_sequences_in_whatever_order():
    batch = {"prompt": whole(4, 16), "chosen": whole(4, 64)}
    assert shapes_in(Samples([batch], [4], True).make(Shape(4, 256))) == [(4, 64), (4, 256)]


@pytest.mark.parametrize(
    ("batches", "expected", "is_guessed"),
    [
        ([torch.ones(4, 1, 80, 30), torch.ones(4, 1, 80, 50)], (2, 1, 80, 16), False),
        ([torch.ones(4, 8000)], (2, 16), True),
        ([whole(4, 5, 64)], (2, 5, 16), True),
    ],
    ids=["spectrograms", "waveforms", "choices"],
)
def test_other_inputs_have_a_length_too(batches, expected, is_guessed):
    samples = Samples(batches, [4] * len(batches), True)
    assert samples.make(Shape(2, 16)).shape == expected
    assert bool(samples.guesses) == is_guessed


def test_samples_that_are_joined_into_one_row_are_known():
    samples = Samples([whole(1, 238)], [4], False)
    assert (samples.joins_samples, samples.shape) == (True, (1, 238))


def only_full_batches(rows):
    return torch.stack(rows).view(16, 16)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("collate", "expected"),
    [(pad_sequence, (8, 2)), (torch.stack, (2, 8)), (only_full_batches, (2, 8))],
)
def test_a_shorter_batch_tells_the_axes_of_a_square_one_apart(
    monkeypatch, collate, expected, workers
):
    monkeypatch.setattr(_BaseDataLoaderIter, "_next_index", loaders._noting_size)
    loader = DataLoader([*whole(16 * 6, 16)], 16, collate_fn=collate, num_workers=workers)
    source = loaders.Source(loader, wants_length=False)
    assert source.samples.shape == (16, 16)
    assert source.samples.make(Shape(2, 8)).shape == expected
    assert (source.has_batch(6), source.has_batch(7)) == (True, False)


def test_a_streams_short_last_batch_does_not_turn_a_square_one_round():
    samples = Samples([torch.ones(32, 32), torch.ones(20, 32)], [32, 32], False)
    assert samples.make(Shape(2)).shape == (2, 32)


def test_a_shortened_batch_does_not_stand_for_the_others():
    samples = Samples([whole(16, 16), whole(15, 40), whole(16, 30)], [16, 15, 16], False)
    assert (samples.shape, samples.guesses) == ((16, 40), [])


def test_a_detectors_boxes_are_not_taken_for_samples():
    batches = [([torch.ones(3, 9, 9)] * 2, [torch.ones(n, 4)] * 2) for n in (2, 8, 4, 6, 10)]
    samples = Samples(batches, [2] * 5, False)
    assert (samples.size, samples.guesses) == (2, [])
