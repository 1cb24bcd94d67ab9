"""The one walk over dependencies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

_Node = TypeVar("_Node")


def walk(
    roots: Iterable[_Node], needs: Callable[[_Node], Iterable[_Node]], needed_first: bool = True
) -> list[_Node]:
    """Returns the roots and all that they need, each once. Declarations limit the depth."""
    seen: set[int] = set()
    order: list[_Node] = []
    for root in roots:
        _visit(root, needs, needed_first, seen, order)
    return order


def _visit(
    node: _Node,
    needs: Callable[[_Node], Iterable[_Node]],
    needed_first: bool,
    seen: set[int],
    order: list[_Node],
) -> None:
    if id(node) not in seen:
        seen.add(id(node))
        position = len(order)
        for other in needs(node):
            _visit(other, needs, needed_first, seen, order)
        order.insert(len(order) if needed_first else position, node)
