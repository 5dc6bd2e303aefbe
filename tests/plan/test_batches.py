"""Batches of any form are cut down and stretched."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from transformers.tokenization_utils_base import BatchEncoding

from memwatch._plan.messages import Shape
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
    assert samples.is_size_guessed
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
