"""The bridge to the shim's reader of autograd's nodes: csrc/api/nodes.cpp. A node is an address."""

import ctypes
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from memwatch._shim.calling import declare

_NODE_OBJECT_BYTES = 3 * ctypes.sizeof(c_void_p)


class NodeReader:
    """Every node that it has given lives for as long as it does."""

    def __init__(self, dll: ctypes.CDLL) -> None:
        declare(
            dll,
            ("node_of", c_void_p, [c_void_p, py_object]),
            ("node_class", c_char_p, [c_void_p]),
            ("node_number", c_uint64, [c_void_p]),
            ("node_edges", c_uint32, [c_void_p]),
            ("next_node", c_void_p, [c_void_p, c_uint32]),
            ("node_context", py_object, [c_void_p]),
            ("node_attribute", py_object, [c_void_p, py_object, c_char_p]),
        )
        self._dll = dll
        self._owner: list[object] = []

    def node_of(self, tensor_address: int) -> Any:
        return self._dll.memwatch_node_of(tensor_address, self._owner)

    def mangled_class(self, node: int) -> str:
        return bytes(self._dll.memwatch_node_class(node)).decode()

    def number(self, node: int) -> int:
        return int(self._dll.memwatch_node_number(node))

    def children(self, node: int) -> list[Any]:
        edges = range(self._dll.memwatch_node_edges(node))
        return [self._dll.memwatch_next_node(node, edge) for edge in edges]

    def context(self, node: int) -> Any:
        return self._dll.memwatch_node_context(node)

    def attribute(self, node: int, kind: type, name: str) -> Any:
        """`kind` must be the node's. If its layout is not the known one, this is an empty tuple."""
        if kind.__basicsize__ != _NODE_OBJECT_BYTES:
            return ()
        return self._dll.memwatch_node_attribute(node, kind, name.encode())
