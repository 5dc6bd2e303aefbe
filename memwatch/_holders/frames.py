"""Reads a frame's variables, and leaves the frame as it was.

Up to Python 3.12, `f_locals` does not. It refills a dict that the frame keeps, which undoes what a
debugger or exec() has put there, and keeps every value alive. So the variables are read from the
frame's own slots, whose layout in those versions is final.
"""

import ctypes
import gc
import inspect
import sys
from types import CellType, FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_SLOTS = ctypes.POINTER(ctypes.py_object)
# In Python 3.11 and 3.12, a frame object's second member points to a _PyInterpreterFrame.
_INNER_FRAME = object.__basicsize__ + _WORD
_WORDS_BEFORE_LOCALSPLUS = 9


def visible_variables(frame: FrameType) -> dict[str, Any]:
    """With the globals, which are all that the frame of a module has."""
    is_a_functions = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return {**frame.f_globals, **(variables_of(frame) if is_a_functions else {})}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Those that have a value, for the frame of a function."""
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    else:
        code, variables = frame.f_code, {}
        cells = code.co_cellvars + code.co_freevars
        if sys.version_info >= (3, 11):  # where an argument and its cell share a slot
            own_cells = (name for name in code.co_cellvars if name not in code.co_varnames)
            names = (*code.co_varnames, *own_cells, *code.co_freevars)
            slots, first = _SLOTS.from_address(id(frame) + _INNER_FRAME), _WORDS_BEFORE_LOCALSPLUS
        else:
            names = code.co_varnames + cells
            slots, first = ctypes.cast(id(frame), _SLOTS), FrameType.__basicsize__ // _WORD - 1
        for index, name in enumerate(names, first):
            try:
                value = slots[index]  # one step under the GIL, so the frame cannot move meanwhile
            except ValueError:  # it is unbound
                continue
            is_in_a_cell = name in cells and type(value) is CellType
            for each in gc.get_referents(value) if is_in_a_cell else [value]:
                variables[name] = each
        return variables
