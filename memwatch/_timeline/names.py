"""Names each module by its path from the outermost module that holds it.

This runs on the job's thread and catches nothing, since a signal handler may be what raised. So it
runs none of the job's code, and copes with a module that is half initialised or is being changed.
"""

import weakref
from functools import partial
from time import monotonic  # now, before a test can put a mock in its place

from torch import nn

from memwatch._runtime.dynamo import never_compiled
from memwatch._runtime.module_tree import children_of, table_of, wraps
from memwatch._runtime.objects import live_instances, when_freed
from memwatch._shim.library import Library

_PARTS = ("_modules", "_parameters")
_FREE_SEARCHES = 8
# After those, searches take at most this share of the time, for jobs that make modules as they go.
_SEARCH_SHARE = 0.002


class Names:
    def __init__(self, tracing: Library) -> None:
        self._tracing = tracing
        # By id(), since a module need not be hashable.
        self.keys: dict[int, int] = {}
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        self._roots: dict[int, weakref.ref[nn.Module]] = {}
        self._searches = 0
        self._next_search = 0.0

    @never_compiled
    def key_of_new(self, module: nn.Module) -> int:
        """Names a module that is called for the first time, and all of its model."""
        if issubclass(type(module), nn.Module):  # any class may borrow its __call__
            self._label_tree(self._outermost(module))
        return self.keys.get(id(module)) or self._tracing.module_key(type(module).__name__, False)

    def _outermost(self, module: nn.Module) -> nn.Module:
        """A job may call only a model's parts, and a part has no link to its owner."""
        started = monotonic()
        # A transform or a loss is seldom a model's part, and must not use up the free searches.
        is_free = self._searches < _FREE_SEARCHES and any(table_of(module, name) for name in _PARTS)
        if not is_free and started < self._next_search:
            return module
        owners = {
            id(child): owner
            for owner in live_instances(nn.Module)
            for _, child in children_of(owner)
            if type(owner).__name__ != "GraphModule"
        }
        self._searches += is_free
        self._next_search = started + (monotonic() - started) / _SEARCH_SHARE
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
            compiled = dict(children_of(module)).get("_orig_mod", module)
            texts[id(module)] = module, path or type(compiled).__name__
            for name, child in reversed(children_of(module)):
                is_wrapped = wraps(module, name)
                waiting.append((child, path if is_wrapped else f"{path}.{name}".lstrip(".")))
        own_root = weakref.ref(root)
        for key, (module, text) in texts.items():
            # A slice of a model, or a new wrapper around its parts, does not rename them.
            earlier_root = self._roots[key]() if key in self._roots else None
            if earlier_root is None or id(earlier_root) in texts:
                self._label(module, text)
                self._roots[key] = own_root

    def _label(self, module: nn.Module, text: str) -> None:
        key = id(module)
        if key not in self._references:
            tables = self.keys, self._roots, self._references
            self._references[key] = when_freed(module, *(partial(t.pop, key, None) for t in tables))
        is_wrapper = any(wraps(module, name) for name, _ in children_of(module))
        self.keys[key] = self._tracing.module_key(text, is_wrapper)
