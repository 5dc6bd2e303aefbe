"""Proves that a tensor is garbage in a reference cycle, without collecting it."""

import gc
import sys
from collections import Counter
from functools import partial
from operator import is_not
from typing import Any

import torch

from memwatch._runtime.objects import live_instances, own_attributes

# Each round reads all of Python's objects, once for each member.
_MAX_ROUNDS, _MAX_MEMBERS = 8, 60


def dead_cycle_of(tensor_id: int) -> str | None:
    """Such as "Request.pixels", if all that leads to the tensor is held only by itself.

    Call it with collection paused, while no other thread may be building a tuple of such things.
    """
    members: list[Any] = [each for each in live_instances(torch.Tensor) if id(each) == tensor_id]
    known, newest = {id(members), tensor_id}, 0
    for _ in range(_MAX_ROUNDS):
        wanted = tuple(members[newest:])
        referrers = [*filter(partial(is_not, wanted), gc.get_referrers(*wanted))]
        newest = len(members)
        members += filter(lambda each: id(each) not in known, referrers)
        known.update(map(id, referrers))
        del referrers, wanted
        if len(members) == newest or len(members) > _MAX_MEMBERS:
            break
    if len(members) != newest or newest < 2:
        return None
    members.append(object())  # which shows how many references this function has to each
    counts = list(map(sys.getrefcount, members))
    inside = Counter(map(id, gc.get_referents(*members)))
    if any(counts[n] - counts[-1] != inside[id(members[n])] for n in range(1, newest)):
        return None
    names = (
        f"{type(owner).__name__}.{name}"
        for owner in members[1:]
        for name, value in own_attributes(owner).items()
        if id(value) in known and type(name) is str and not callable(value)
    )
    return next(names, f"a {type(members[1]).__name__}")
