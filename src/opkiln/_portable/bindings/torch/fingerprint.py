"""A digest of what torch.compile learns from an operator. It is random where that cannot be known."""

from __future__ import annotations

import builtins
import dis
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType

import torch

from opkiln._frameworks.torch import private
from opkiln._portable.operators import Function, Operator

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, torch.dtype)
_PURE_BUILTINS = """abs all any bool complex dict divmod enumerate filter float int isinstance len list map max
    min pow range reversed round slice sorted sum tuple zip AssertionError NotImplementedError RuntimeError
    TypeError ValueError"""


class _UnknowableError(Exception):
    """A callback reads something that may differ while its code stays the same."""


def fingerprint(operator: Operator, published: Collection[Operator]) -> str:
    """Returns a digest of the operator's rule, dtypes and callbacks, or a random one if that cannot be known.

    A kernel's code is no part of it, since a compiled graph calls whichever kernel has the name.
    """
    try:
        meaning = list(_meaning(operator, published, []))
    except (_UnknowableError, RecursionError):
        return os.urandom(32).hex()
    return hashlib.sha256(repr(meaning).encode()).hexdigest()


def _meaning(value: object, published: Collection[Operator], seen: list[object]) -> Iterator[object]:
    if type(value) in _PLAIN:
        yield value
    elif isinstance(value, tuple | frozenset) and type(value) in (tuple, frozenset):
        items = [repr(list(_meaning(item, published, seen))) for item in value]
        yield (type(value).__name__, items if isinstance(value, tuple) else sorted(items))
    elif name := _library_names().get(id(value)):
        yield ("library", name)
    elif value_seen := [index for index, other in enumerate(seen) if other is value]:
        yield ("again", value_seen[0])
    else:
        seen.append(value)
        yield type(value).__name__
        yield from _meaning(_parts(value, published), published, seen)


def _parts(value: object, published: Collection[Operator]) -> tuple[object, ...]:
    # A graph calls any other operator by a name that another process may give to other code.
    if isinstance(value, Function) and value._operator in published:
        return (value._operator.request.name, value._operator, value._is_padded)
    if isinstance(value, Operator):
        kernels = [(k.device, k.dtypes, k.roles, k.flags) for k in value.schema.kernels.all]
        return (value.schema.first.rule, repr(kernels), *value.callbacks())
    if isinstance(value, FunctionType):
        named = (*(value.__kwdefaults__ or {}).items(), *vars(value).items())
        return (value.__code__, value.__defaults__, named, *_read_by(value, value.__code__))
    if isinstance(value, CodeType):
        names = (value.co_names, value.co_varnames, value.co_cellvars, value.co_freevars)
        signature = (value.co_argcount, value.co_kwonlyargcount, value.co_flags)
        return (value.co_code, value.co_exceptiontable, value.co_consts, names, signature)
    if type(value) is functools.partial:
        return (value.func, value.args, *value.keywords.items())
    if type(value) is slice:
        return (value.start, value.stop, value.step)
    raise _UnknowableError


def _read_by(function: FunctionType, code: CodeType) -> Iterator[object]:
    """Yields each value that the code takes from outside the function."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in ("IMPORT_NAME", "LOAD_BUILD_CLASS"):
            raise _UnknowableError
        try:
            if step.opname == "LOAD_GLOBAL":
                scope = function.__globals__ if step.argval in function.__globals__ else vars(builtins)
                value = scope[step.argval]
            elif step.opname == "LOAD_DEREF" and step.argval in cells:
                value = cells[step.argval].cell_contents
            else:
                continue
        except (KeyError, ValueError):  # it has no value yet
            raise _UnknowableError from None
        for read in itertools.takewhile(_reads_an_attribute, steps[index + 1 :]):
            # The second is an Extension, on the way to its operators.
            if not isinstance(value, ModuleType) and type(value).__module__ != "opkiln._extension":
                break
            # `ext.ops` lists an operator only once it is loaded, and a key must not start a build.
            if read.argval not in vars(value) and read.argval not in dir(value):
                raise _UnknowableError
            value = getattr(value, read.argval)
        yield value
    for inner in code.co_consts:
        yield from _read_by(function, inner) if isinstance(inner, CodeType) else ()


def _reads_an_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


@functools.cache
def _library_names() -> dict[int, str]:
    """Names, by id, what depends only on its arguments and on the versions that torch's own key has."""
    tensor_functions = [n for n in dir(private.tensor_functions) if hasattr(torch.ops.aten, n)]
    listed = {
        builtins: _PURE_BUILTINS.split(),
        math: dir(math),
        torch: ["Tensor", "einsum", "finfo", "iinfo", *tensor_functions],
        **{module: dir(module) for module in (torch.nn.functional, torch.special, torch.linalg, torch.fft)},
    }
    return {
        id(value): f"{module.__name__}.{name}"
        for module, names in listed.items()
        for name in names
        if callable(value := vars(module).get(name)) and not name.startswith("_")
    }
