"""The bridge to the shim's reader of autograd's nodes: csrc/api/nodes.cpp. A node is an address."""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from memwatch._shim.calling import bind

_NODE_OBJECT_BYTES = 3 * ctypes.sizeof(c_void_p)


class NodeReader:
    """Keeps every node that it has returned alive, for as long as it lives itself."""

    def __init__(self, dll: ctypes.CDLL) -> None:
        self._node_of = bind(dll, "node_of", c_void_p, c_void_p, py_object)
        self.mangled_class: Callable[[int], bytes] = bind(dll, "node_class", c_char_p, c_void_p)
        self.sequence_nr: Callable[[int], int] = bind(dll, "node_number", c_uint64, c_void_p)
        self._edge_count = bind(dll, "node_edges", c_uint32, c_void_p)
        self._next_node = bind(dll, "next_node", c_void_p, c_void_p, c_uint32)
        self.context: Callable[[int], Any] = bind(dll, "node_context", py_object, c_void_p)
        self._attribute = bind(dll, "node_attribute", py_object, c_void_p, py_object, c_char_p)
        self._keep_alive: list[object] = []

    def node_of(self, tensor_address: int) -> Any:
        return self._node_of(tensor_address, self._keep_alive)

    def children(self, node: int) -> list[Any]:
        return [self._next_node(node, edge) for edge in range(self._edge_count(node))]

    def attribute(self, node: int, kind: type, name: str) -> Any:
        """`kind` must be the node's. If its layout is not the known one, this is an empty tuple."""
        if kind.__basicsize__ != _NODE_OBJECT_BYTES:
            return ()
        return self._attribute(node, kind, name.encode())
