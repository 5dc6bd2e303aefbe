"""Which module is whose child, and which tensors are parameters.

This runs on the job's thread and catches nothing, since a signal handler may be what raised. So it
runs none of the job's code, and copes with a module that is half initialised or is being changed.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from memwatch._runtime.dynamo import never_compiled, skip_frame
from memwatch._runtime.objects import live_instances, own_attributes, when_freed
from memwatch._shim.library import Library

# Where a wrapper keeps the module that it stands for. These are left out of paths.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
address_of = vars(torch._C.TensorBase)["_cdata"].__get__


def wraps(module: nn.Module, child_name: str) -> bool:
    parallel = nn.DataParallel, nn.parallel.DistributedDataParallel
    return child_name in _WRAPPED or (child_name == "module" and issubclass(type(module), parallel))


def table_of(module: nn.Module, name: str) -> dict[Any, Any]:
    """A copy of `_modules` or `_parameters`, made in one step under the GIL."""
    table: Any = own_attributes(module).get(name)
    if not issubclass(type(table), dict):  # as in a scripted module
        table = own_attributes(table).get("_python_modules")
    return dict.copy(table) if issubclass(type(table), dict) else {}


def follow_modules(shim: Library) -> None:
    """Tells the shim of modules as they are put together, so that calling one costs nothing."""
    watchers: dict[int, weakref.ref[nn.Module]] = {}
    set_state = nn.Module.__setstate__

    @never_compiled
    def add_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if is_dynamo_compiling() or type(name) is not str:
            return
        if not (issubclass(type(parent), nn.Module) and issubclass(type(child), nn.Module)):
            return
        for module in parent, child:
            if (key := id(module)) not in watchers:
                forget = functools.partial(shim.forget_module, key)
                watchers[key] = when_freed(module, forget, functools.partial(watchers.pop, key, 0))
        shown = "" if wraps(parent, name) else name[:200]
        shim.add_module(id(parent), id(child), shown)

    @never_compiled
    def add_parameter(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if not is_dynamo_compiling() and issubclass(type(parameter), torch.Tensor):
            with torch._C.DisableTorchFunction():
                shim.note_parameter(address_of(parameter))

    @never_compiled
    def add_parts(module: nn.Module) -> None:
        for name, child in table_of(module, "_modules").items():
            add_child(module, name, child)
        for name, parameter in table_of(module, "_parameters").items():
            add_parameter(module, name, parameter)

    # A module that is copied or unpickled gets its parts without a call of the hooks.
    @skip_frame
    @functools.wraps(set_state)
    def setting_state(self: nn.Module, state: Any) -> None:
        set_state(self, state)  # type: ignore[no-untyped-call]
        if not is_dynamo_compiling():
            add_parts(self)

    nn.Module.__setstate__ = setting_state  # type: ignore[method-assign]
    nn.modules.module.register_module_module_registration_hook(add_child)
    nn.modules.module.register_module_parameter_registration_hook(add_parameter)
    if not getattr(torch.__spec__, "_initializing", False):  # or there can be none yet
        for module in live_instances(nn.Module):
            add_parts(module)
