"""Finds live objects without running any of the job's code."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain, compress, starmap
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any


def live_instances(kind: type) -> list[Any]:
    """Those that the garbage collector knows, and so none that gc.freeze() has set aside.

    It is all one C call. A Python loop would let other threads run while it holds every object, and
    one that is building a tuple fails if anyone else holds that. Nor is isinstance() used, since
    that asks a proxy for its class.
    """
    objects: list[Any] = []
    gather = map(objects.extend, starmap(gc.get_objects, [()]))
    choose = compress(objects, map(partial(type.__subclasscheck__, kind), map(type, objects)))
    try:
        return list(chain(gather, choose, starmap(objects.clear, [()])))[1:-1]
    finally:
        objects.clear()


def when_freed(value: object, *calls: Callable[[], object]) -> "weakref.ref[Any]":
    """Makes the calls, once, if `value` is freed while the result is kept.

    They must run no Python code, and nor does this. A signal handler could run there, and Python
    ignores whatever is raised in a weak reference's callback.
    """
    return weakref.ref(value, partial(next, zip(*(starmap(c, [()]) for c in calls), strict=False)))


def own_attributes(value: object) -> dict[Any, Any] | None:
    """Its __dict__, unless that is a property, as a proxy's is."""
    tables = map(type.__dict__["__dict__"].__get__, type.__dict__["__mro__"].__get__(type(value)))
    for table in tables:
        if type(getter := table.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            attributes = getter.__get__(value)
            return attributes if type(attributes) is dict else None
    return None
