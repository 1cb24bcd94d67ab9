"""The operators that each extension had when it was last loaded. A framework may be imported only after that."""

from __future__ import annotations

from collections.abc import Sequence

from opkiln._portable.operators import Operator
from opkiln._spec.request import Request

_operators: dict[object, Sequence[Operator]] = {}


def note(request: Request, operators: Sequence[Operator]) -> None:
    _operators[_extension_of(request)] = operators


def operators_of(request: Request) -> Sequence[Operator]:
    return _operators.get(_extension_of(request), ())


def _extension_of(request: Request) -> object:
    """Returns what an edit leaves as it is."""
    return request.name, request.root, request.sources
