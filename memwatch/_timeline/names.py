"""Names each module by its path from the outermost module that holds it."""

import time
import weakref
from contextlib import suppress
from functools import partial

from torch import nn

from memwatch._job.dynamo import never_compiled
from memwatch._job.objects import live_instances
from memwatch._shim.tracing import Tracing

# Where a wrapper keeps the module that it stands for. These are left out of paths.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FREE_SEARCHES = 8
# After those, searches take at most this share of the time, for jobs that make modules as they go.
_SEARCH_SHARE = 0.002


class Names:
    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        # By id(), since a module need not be hashable.
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        self._roots: dict[int, weakref.ref[nn.Module]] = {}
        self._searches = 0
        self._next_search = 0.0

    @never_compiled
    def enter_new(self, module: nn.Module) -> int:
        """Names a module that is called for the first time, and all of its model, and enters it."""
        with suppress(Exception):  # it is half made, or another thread is changing it
            self._label_tree(self._outermost(module))
        if (place := self._tracing.enter_module(module)) >= 0:
            return place
        stand_in = object()  # so that the next call tries again
        self._tracing.name_module(id(stand_in), type(module).__name__)
        try:
            return self._tracing.enter_module(stand_in)
        finally:
            self._tracing.forget_module(id(stand_in))

    def _outermost(self, module: nn.Module) -> nn.Module:
        """A job may call only a model's parts, and a part has no link to its owner."""
        started = time.monotonic()
        # A transform or a loss is seldom a model's part, and must not use up the free searches.
        is_free = self._searches < _FREE_SEARCHES and bool(module._modules or module._parameters)
        if not is_free and started < self._next_search:
            return module
        owners = {
            id(child): owner
            for owner in live_instances(nn.Module)
            for _, child in _children(owner)
            if type(owner).__name__ != "GraphModule"
        }
        self._searches += is_free
        self._next_search = started + (time.monotonic() - started) / _SEARCH_SHARE
        while (owner := owners.pop(id(module), None)) is not None:
            module = owner
        return module

    def _label_tree(self, root: nn.Module) -> None:
        texts: dict[int, tuple[nn.Module, str]] = {}
        waiting = [(root, "")]
        while waiting:
            module, path = waiting.pop()
            if id(module) in texts:  # a shared module keeps its first path
                continue
            compiled = dict(_children(module)).get("_orig_mod", module)
            texts[id(module)] = module, path or type(compiled).__name__
            for name, child in reversed(_children(module)):
                is_wrapped = _wraps(module, name)
                waiting.append((child, path if is_wrapped else f"{path}.{name}".lstrip(".")))
        own_root = weakref.ref(root)
        for key, (module, text) in texts.items():
            # A slice of a model, or a new wrapper round its parts, does not rename them.
            earlier_root = self._roots[key]() if key in self._roots else None
            if earlier_root is None or id(earlier_root) in texts:
                self._label(module, text)
                self._roots[key] = own_root

    def _label(self, module: nn.Module, text: str) -> None:
        key = id(module)
        if key not in self._references:
            self._references[key] = weakref.ref(module, partial(self._forget, key))
        is_wrapper = any(_wraps(module, name) for name, _ in _children(module))
        self._tracing.name_module(key, text, is_wrapper=is_wrapper)

    @never_compiled
    def _forget(self, key: int, _: object) -> None:
        self._tracing.forget_module(key)
        self._references.pop(key, None)
        self._roots.pop(key, None)


def _wraps(module: nn.Module, child_name: str) -> bool:
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    return child_name in _WRAPPED or (child_name == "module" and isinstance(module, parallel))


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = vars(module).get("_modules", {})
    return [(name, child) for name, child in list(children.items()) if child is not None]
