"""Immutable nodes that are equal only when identical, so comparing a large graph costs nothing."""

from typing import Any
from weakref import WeakValueDictionary

_NODES: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Constructing a class again with the same arguments gives the same object."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _NODES.get(key)
        if node is None:
            node = _NODES[key] = super().__call__(*fields)
        return node
