"""IPython's entry points. They leave it to the notebook to import torch, when it is ready."""

import sys
from typing import TYPE_CHECKING, Any

from memwatch._errors import describe, warn
from memwatch._imports import after_import

if TYPE_CHECKING:
    from memwatch._notebook.cells import Cell


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: Cell | None = None
        self._depth = 0  # %%capture and the like run a cell within a cell

    def load(self) -> None:
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)
        self._depth = 1  # the cell that loads it
        if "torch" in sys.modules:
            self._start()
        else:
            after_import("torch", self._start)

    def unload(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._depth = 1
        self._after()

    def _before(self, *_: object) -> None:
        self._depth += 1
        self._start()

    def _start(self) -> None:
        if self._depth and self._cell is None and "torch" in sys.modules:
            try:
                from memwatch._notebook.cells import Cell

                self._cell = Cell(self._shell)
            except Exception as error:
                warn(f"{describe(error)} Cells are not measured.")

    def _after(self, *_: object) -> None:
        self._depth = max(0, self._depth - 1)
        if self._cell and not self._depth:
            cell, self._cell = self._cell, None
            try:
                for line in cell.end():
                    print(line)
            except Exception as error:
                warn(f"{describe(error)} This cell was not measured.")


_loaded: dict[int, _Extension] = {}


def load_ipython_extension(shell: Any) -> None:
    _loaded[id(shell)] = _Extension(shell)
    _loaded[id(shell)].load()


def unload_ipython_extension(shell: Any) -> None:
    _loaded.pop(id(shell)).unload()
