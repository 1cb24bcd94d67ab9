"""A Python function for a custom operator, with the arguments and results of Paddle's own."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable
from typing import Any

from paddle import _C_ops
from paddle.base import core
from paddle.base.framework import OpProtoHolder
from paddle.jit.marker import unified

# Paddle adds these to every operator.
_BUILT_IN_ATTRIBUTES = (
    "op_role",
    "op_role_var",
    "op_namescope",
    "op_callstack",
    "op_device",
    "with_quant_attr",
)

# By Paddle's numbers for them.
_ATTRIBUTE_TYPES = {
    0: "int",
    1: "float",
    2: "str",
    6: "bool",
    9: "int",
    15: "float",
    **{
        number: f"collections.abc.Sequence[{kind}]"
        for number, kind in ((3, "int"), (4, "float"), (5, "str"), (11, "int"))
    },
}


def wrap(name: str) -> Callable[..., Any]:
    proto = OpProtoHolder.instance().get_op_proto(name)
    inputs = [item.name for item in proto.inputs]
    parameters = [_parameter(each, _tensor_type(each, "collections.abc.Sequence")) for each in inputs]
    parameters += [
        _parameter(item.name, _ATTRIBUTE_TYPES.get(item.type, "typing.Any"))
        for item in proto.attrs
        if item.name not in _BUILT_IN_ATTRIBUTES
    ]
    output_count = len(proto.outputs)
    returned = _tensor_type(proto.outputs[0].name, "list") if output_count == 1 else "list[typing.Any]"
    input_of_output = core.eager._get_custom_operator_inplace_map(name)
    signature = inspect.Signature(parameters, return_annotation=returned)
    arity = len(signature.parameters)

    def call(*arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != arity:
            arguments = signature.bind(*arguments, **named).args
        flat = _C_ops._run_custom_op(name, *arguments)
        results, position = [], 0
        for output in range(output_count):
            source = input_of_output.get(output)
            if source is not None and arguments[source] is None:
                result, width = None, 1
            elif source is not None and "@VECTOR" in inputs[source]:
                width = len(arguments[source])
                result = flat[position : position + width]
            else:
                result, width = flat[position], 1
            results.append(result)
            position += width
        return results[0] if output_count == 1 else results

    call.__name__ = call.__qualname__ = name
    vars(call)["__signature__"] = signature
    # Marks it as working on static graphs as it is, so that to_static does not rewrite it.
    marked: Callable[..., Any] = unified(call)
    return marked


def _tensor_type(declared: str, sequence: str) -> str:
    text = f"{sequence}[paddle.Tensor]" if "@VECTOR" in declared else "paddle.Tensor"
    return text + " | None" * ("@OPTIONAL" in declared)


def _parameter(declared: str, annotation: str) -> inspect.Parameter:
    name = declared.partition("@")[0].lower()
    return inspect.Parameter(
        name + "_" * keyword.iskeyword(name), inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation
    )
