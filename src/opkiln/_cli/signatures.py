"""Each kind of operator's arguments and results, as the text that follows a name in a `def`."""

from __future__ import annotations

import ast
import inspect
import keyword
import re
from typing import Any

from opkiln._portable import abi
from opkiln._portable.operators import Function

MODULES = ("builtins", "collections.abc", "numpy", "numpy.typing", "paddle", "torch", "typing")
"""Those that a signature may name."""

_ANY = "typing.Any"
_TORCH_TYPES = {
    "Tensor": "torch.Tensor", "SymInt": "int", "SymFloat": "float", "SymBool": "bool", "Scalar": "complex",
    "ScalarType": "torch.dtype", "Device": "torch.device | str", "Layout": "torch.layout", "NoneType": "None",
    "MemoryFormat": "torch.memory_format", "Generator": "torch.Generator", "number": "complex",
    **{name: name for name in ("int", "float", "bool", "str", "complex")},
}  # fmt: skip


def signatures_of(operator: Any) -> list[str]:
    """Returns one for each overload, and none for what is no function or does not describe itself."""
    if isinstance(operator, Function):
        return [_of_portable(operator)]
    if type(operator).__name__ == "OpOverloadPacket":
        return [_of_schema(getattr(operator, name)._schema) for name in operator.overloads()]
    if inspect.isbuiltin(operator):
        return _of_pybind11(operator.__name__, operator.__doc__ or "")
    if inspect.isfunction(operator):  # Paddle's, whose annotations are text
        return [str(inspect.signature(operator)).replace("'", "")]
    return []


def _joined(results: list[str]) -> str:
    return results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]" if results else "None"


def _of_portable(function: Function) -> str:
    schema, inputs, results = function._operator.schema, [], []
    array = "Array" if schema.arrays else _ANY
    for parameter in schema.inputs:
        text = array if parameter.role != abi.SCALAR else parameter.kind.__name__
        # A framework's array of one number serves as a scalar.
        text = {"int": "typing.SupportsIndex", "float": "typing.SupportsFloat"}.get(text, text)
        text = f"collections.abc.Sequence[{text}]" if parameter.is_list else text
        inputs.append(
            f"{parameter.name}: {text}{' | None' * parameter.is_optional}{' = ...' * parameter.has_default}"
        )
    inputs += ["*"] * bool(schema.options) + [f"{name}: {_ANY} = ..." for name in schema.options]
    for parameter in schema.public:
        results += [(f"list[{array}]" if parameter.is_list else array) + " | None" * parameter.is_optional]
        results += [array] * (function._is_padded and parameter in schema.bounded)
    return f"({', '.join(inputs)}) -> {_joined(results)}"


def _of_schema(schema: Any) -> str:
    inputs: list[str] = []
    for argument in schema.arguments:
        inputs += ["*"] * (argument.kwarg_only and "*" not in inputs)
        name = argument.name + "_" * keyword.iskeyword(argument.name)
        text = _of_torch_type(argument.real_type, "collections.abc.Sequence")
        inputs.append(f"{name}: {text}{' = ...' * argument.has_default_value()}")
    return f"({', '.join(inputs)}) -> {_joined([_of_torch_type(each.real_type, 'list') for each in schema.returns])}"


def _of_torch_type(kind: Any, sequence: str) -> str:
    inner = [_of_torch_type(each, sequence) for each in kind.containedTypes()]
    wrappers = {"OptionalType": "{} | None", "ListType": sequence + "[{}]"}
    return (
        wrappers[kind.kind()].format(*inner) if kind.kind() in wrappers else _TORCH_TYPES.get(str(kind), _ANY)
    )


def _of_pybind11(name: str, doc: str) -> list[str]:
    """Reads the lines that pybind11 starts a docstring with. A type that only C++ or the module knows is Any."""
    found = []
    for text in re.findall(rf"(?m)^(?:\d+\. )?{re.escape(name)}(\(.*\) -> .*)$", doc):
        plain = re.sub(r" = <[^<>]*>", " = ...", text)
        plain = re.sub(r"\w+(::\w+)+(<[^()]*>)?", _ANY, plain)
        try:
            function: Any = ast.parse(f"def f{plain}: ...").body[0]
        except SyntaxError:
            return []
        given = function.args
        given.defaults = [ast.Constant(...) for _ in given.defaults]
        given.kw_defaults = [default and ast.Constant(...) for default in given.kw_defaults]
        for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg):
            if argument:
                argument.annotation = _known(argument.annotation)
        found.append(f"({ast.unparse(given)}) -> {ast.unparse(_known(function.returns))}")
    return found


def _known(annotation: ast.expr | None) -> ast.expr:
    plain = (
        "None",
        "bool",
        "bytes",
        "complex",
        "dict",
        "float",
        "int",
        "list",
        "object",
        "set",
        "str",
        "tuple",
    )
    text = ast.unparse(annotation) if annotation else _ANY
    names = re.findall(r"[A-Za-z_][\w.]*", text)
    is_known = all(name in plain or name.rpartition(".")[0] in MODULES for name in names)
    return ast.parse(text if is_known else _ANY, mode="eval").body
