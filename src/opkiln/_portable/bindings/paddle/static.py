"""Puts a call into a program of `paddle.jit.to_static`, as an operator that runs the dynamic binding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._portable import abi, derivatives
from opkiln._portable.bindings import direct
from opkiln._portable.bindings.paddle.arrays import ARRAYS, LIBRARY
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Operator
from opkiln._portable.shapes import PLAIN
from opkiln._portable.stand_ins import Unsaved

_Described = tuple[Sequence[int], Any]
"""A shape, with -1 for a size that is known only when the program runs, and a dtype."""

_numbers = itertools.count()


class _Unknown:
    """A size that passes every check, which the call makes again when it runs."""

    def __eq__(self, other: object) -> bool:
        return True

    def __ge__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __floordiv__(self, other: object) -> _Unknown:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __rfloordiv__ = __floordiv__

    def __repr__(self) -> str:
        return "?"


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sizes: choose(sizes) if all(isinstance(size, int) for size in sizes) else _Unknown()


_ARITHMETIC = {
    **PLAIN,
    "min": _extreme(min),
    "max": _extreme(max),
    "is_one": lambda size: type(size) is int and size == 1,
}


def add_to_program(operator: Operator, given: Sequence[Any], padded: bool, is_wanted: bool) -> Sequence[Any]:
    """Adds the call, and its gradient if that is wanted. Returns its results."""
    schema, places, arrays = (
        operator.schema,
        operator.schema.places_in(given),
        operator.schema.arrays_in(given),
    )
    if not hasattr(paddle._C_ops, "_run_python_op"):
        raise UnavailableError(f"{schema.name}: to_static(full_graph=True) needs Paddle 3.3. Upgrade it.")
    for (parameter, item), array in zip(places, arrays, strict=True):
        if not isinstance(array, paddle.pir.Value | paddle.Tensor):
            parameter.refuse(f"must be a Paddle tensor like the others, not {type(array).__name__}.", item)
    # Paddle's layer loses count of its inputs if one comes twice.
    seen: dict[int, int] = {}
    arrays = [
        x.clone() if is_wanted and seen.setdefault(id(x), at) != at else x for at, x in enumerate(arrays)
    ]
    # A size that the program works out, as x.shape[0] may be, is an input like the arrays.
    traced = {
        p.position: given[p.position]
        for p in schema.scalars
        if isinstance(given[p.position], paddle.pir.Value)
    }
    arguments = schema.with_arrays(given, itertools.repeat(...))
    for parameter in schema.scalars:
        at = parameter.position
        arguments[at] = _Unknown() if at in traced else parameter.plain(given[at])
    described = _results_of(operator, arguments, arrays, padded)
    changed = [index for index, (parameter, _) in enumerate(places) if parameter.role == abi.IN_OUT]

    def filled(values: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        found, numbers = schema.with_arrays(arguments, values), dict(zip(traced, scalars, strict=True))
        return [numbers[at].item() if at in numbers else value for at, value in enumerate(found)]

    def run(*inputs: Any) -> list[Any]:
        # The program decides which values share memory, so the kernel changes copies.
        values = [x.clone() if index in changed else x for index, x in enumerate(inputs[: len(arrays)])]
        results = direct.run(operator, ARRAYS, filled(values, inputs[len(arrays) :]), padded)
        return [*results, *(values[index] for index in changed)]

    if not described and not changed:
        raise OpkilnError(f"{schema.name} has no output, so a static program would drop it. Give it one.")
    if is_wanted:
        return _with_gradient(
            operator, arguments, padded, run, filled, described, arrays, list(traced.values())
        )
    outputs = [*described, *((arrays[index].shape, arrays[index].dtype) for index in changed)]
    found = _python_operator(schema.name, run, [*arrays, *traced.values()], outputs)
    for result in found:
        result.stop_gradient = True
    for index, content in zip(changed, found[len(described) :], strict=True):
        paddle.assign(content, arrays[index])
    return found[: len(described)]


def _with_gradient(
    operator: Operator,
    arguments: Sequence[Any],
    padded: bool,
    run: Callable[..., list[Any]],
    filled: Callable[[Sequence[Any], Sequence[Any]], list[Any]],
    described: Sequence[_Described],
    arrays: Sequence[Any],
    scalars: Sequence[Any],
) -> Sequence[Any]:
    from paddle.jit.dy2static.py_layer import StaticPyLayerContext

    schema, count = operator.schema, len(arrays)
    owners = derivatives.owners(schema, arguments, padded)
    are_kept = derivatives.are_kept(operator, owners)
    dtypes = [*(array.dtype for array in arrays), *(dtype for _, dtype in described)]
    wanted = [index for index, array in enumerate(arrays) if not array.stop_gradient]

    def forward(context: Any, *inputs: Any) -> Any:
        results = _python_operator(schema.name, run, inputs, described)
        values = zip((*inputs[:count], *results), are_kept, strict=True)
        context.save_for_backward(
            *(x if is_kept else paddle.shape(x) for x, is_kept in values), *inputs[count:]
        )
        return results

    def run_backward(*inputs: Any) -> list[Any]:
        saved, grads = inputs[: -len(described)], inputs[-len(described) :]
        values = [
            x if is_kept or not owner else Unsaved(owner, x.tolist(), dtype)
            for x, is_kept, owner, dtype in zip(saved, are_kept, owners, dtypes, strict=False)
        ]
        # The program has no second derivative, and gives zeros for what it does not use.
        grads = tuple(
            g if p and p.role == abi.OUT else None for g, p in zip(grads, owners[count:], strict=True)
        )
        call = filled(values, saved[len(values) :])
        found = derivatives.gradients(operator, LIBRARY, call, values[count:], grads, padded)
        return [
            paddle.zeros(values[at].shape, dtypes[at]) if found[at] is None else found[at] for at in wanted
        ]

    def backward(context: Any, *grads: Any) -> Any:
        if not operator.vjp:
            derivatives.refuse_gradient(schema)
        outputs = [(arrays[index].shape, dtypes[index]) for index in wanted]
        found = _python_operator(
            f"{schema.name}_vjp", run_backward, [*context.saved_tensor(), *grads], outputs
        )
        return [dict(zip(wanted, found, strict=True)).get(index) for index in range(count + len(scalars))]

    context = StaticPyLayerContext()
    found = paddle.static.nn.static_pylayer(
        functools.partial(forward, context), [*arrays, *scalars], functools.partial(backward, context)
    )
    return found if isinstance(found, list) else [found]


def _results_of(
    operator: Operator, arguments: Sequence[Any], arrays: Sequence[Any], padded: bool
) -> list[_Described]:
    schema = operator.schema
    dtypes = [dtype_name(array.dtype).lower() for array in arrays]
    out_dtype = schema.option("out_dtype", arguments)
    kernel = schema.kernels.fitting(schema.places_in(arguments), dtypes, out_dtype, ARRAYS.can_hold)[0]
    given = [tuple(_Unknown() if size < 0 else size for size in array.shape) for array in arrays]
    shapes = dict(zip(schema.outputs, operator.shapes.outputs(arguments, given, _ARITHMETIC), strict=True))
    described: list[_Described] = []
    for parameter, _, is_counted in schema.result_indices(padded):
        shape = [size if isinstance(size, int) else -1 for size in shapes[parameter]]
        if parameter.bounded_axis is not None and not padded:
            shape[parameter.bounded_axis] = -1
        described += [
            (shape, getattr(paddle, kernel.dtypes[parameter.position])),
            *[([], paddle.int64)] * is_counted,
        ]
    return described


def _python_operator(
    name: str, function: Callable[..., list[Any]], inputs: Sequence[Any], outputs: Sequence[_Described]
) -> list[Any]:
    def unwrapped(values: Sequence[Any]) -> Any:
        return values[0] if len(values) == 1 else tuple(values)

    def infer(*ignored: Any) -> Any:
        return unwrapped(
            [paddle.static.MetaTensor(shape=list(shape), dtype=dtype) for shape, dtype in outputs]
        )

    def run(*tensors: Any) -> Any:
        with paddle.base.dygraph.base.guard(), paddle.no_grad():
            return unwrapped([result.contiguous() for result in function(*tensors)])

    return list(
        paddle._C_ops._run_python_op(
            *inputs,
            name=f"{name}_{next(_numbers)}",
            input_names=[f"x{index}" for index in range(len(inputs))],
            output_names=[f"y{index}" for index in range(len(outputs))],
            attrs={"infer_meta_fn_ptr": infer, "fn_ptr": run},
            inplace_map={},
        )
    )
