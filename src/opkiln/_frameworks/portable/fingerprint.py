"""A digest of what a tracing compiler learns from an operator, the same in every process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType

from opkiln._frameworks.portable.operators import Operator

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def fingerprint(operator: Operator) -> str:
    """A kernel's code is no part of it, since a compiled graph calls whichever kernel has the name."""
    kernels = sorted((kernel.device, kernel.dtypes) for kernel in operator.schema.kernels)
    formulas = list(_meaning((operator.vjp, operator.shapes.function), {}))
    return hashlib.sha256(repr([operator.schema.first.rule, kernels, formulas]).encode()).hexdigest()


def _meaning(value: object, seen: dict[int, object]) -> Iterator[object]:
    """Follows code, and the functions and plain values that it names. Any other object counts as its type."""
    if isinstance(value, _PLAIN):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value
        yield type(value).__name__
        for part in _parts(value):
            yield from _meaning(part, seen)


def _parts(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        names = [name for code in _nested(value.__code__) for name in code.co_names]
        named = [value.__globals__.get(name) for name in names]
        return [
            value.__code__,
            value.__defaults__,
            *(value.__kwdefaults__ or {}).values(),
            *named,
            value.__closure__,
        ]
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.items()]
    # A list or dict may be a log or a cache, which differs from run to run.
    return list(value) if isinstance(value, tuple) else []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _nested(inner) if isinstance(inner, CodeType) else ()
