"""The short way for plain tensors in eager mode.

An operator with a formula or an InOut has a kernel for autograd in Python, and going from Python through the dispatcher
to that doubles a call's time. So where no transform, mode or tracer is at work, this does the kernel's job first.

A loop over a call's arguments costs as much as a small kernel, so the code is written out for each operator, as that
of a dataclass is. It names values by their positions alone: no text of a rule gets into it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._frameworks.torch import private
from opkiln._portable import derivatives
from opkiln._portable.bindings.torch import autograd
from opkiln._portable.bindings.torch.definitions import UNRECORDED
from opkiln._portable.bindings.torch.names import Name
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema
from opkiln._portable.stand_ins import Unsaved

_CALL = """
def call(arguments, padded):
    {arguments} = arguments
    if is_compiling() or is_watched() or not ({are_plain}):
        return otherwise(arguments, padded)
    if ({any_requires_grad}) and is_grad_enabled():
        if not record or is_any_autocast_on() or {any_is_old_batch}:
            return otherwise(arguments, padded)
        {results} = record({arguments})
    else:
        {count_change}
        {results} = compute({arguments})
    return {returned}
"""
_FORWARD_AND_BACKWARD = """
def forward(ctx, {arguments}):
    {results} = found = compute({arguments})
    ctx.save_for_backward({kept})
    ctx.notes = ({notes})
    {leave_grads_out}
    return found

def backward(ctx, *grads):
    ({kept}), ({noted}) = ctx.saved_tensors, ctx.notes
    {stand_ins}
    if {needs_more}:
        {gradients} = gradients(operator, library, ({arguments}), ({outputs}), grads, False)
    else:
        found = operator.vjp(grads, ({outputs}), {arguments})
        {gradients} = found if type(found) is tuple and len(found) == {count} else checked(found, ({arguments}))
        if not ({have_their_shapes}):
            checked(found, ({arguments}))
    return {all_gradients}
"""


def caller(name: Name, numbers: Sequence[Parameter], otherwise: Bound) -> Bound:
    """Returns a function that leaves to `otherwise` all but plain calls, whose `numbers` need no conversion."""
    operator, schema = name.operator, name.operator.schema
    if schema.bounded or not schema.arrays:
        return otherwise
    compute = private.builtin_of(name.overloads(UNRECORDED)[0])
    options = "".join(f"option{index}, " for index in range(len(schema.options)))
    is_fixed = len(schema.certain) == len(schema.arrays)

    def any_array(test: str) -> str:
        if is_fixed:
            return _listed(schema.arrays, test.replace("@", "x{0}"), " or ")
        return f"any([{test.replace('@', 'x')} for x in arrays_in(arguments)])"

    changed = f"({_listed(schema.changed)})" if is_fixed else "arrays_in(arguments, changed)"
    tests = [f"not ({any_array('type(@) not in plain')})"]
    tests += [
        _listed([p], f"type(x{{0}}) is {p.kind.__name__} and {p.bounds[0]} <= x{{0}} <= {p.bounds[1]}")
        for p in numbers
    ]
    code = _CALL.format(
        arguments=_listed(schema.inputs) + options,
        are_plain=" and ".join(tests),
        any_requires_grad=any_array("@.requires_grad"),
        any_is_old_batch=any_array("is_old_batch(@)"),
        count_change=f"count_change({changed})" if schema.changed else "",
        results=_listed(schema.results, "x{}", ", ") or "_",
        returned=_listed(schema.public, "x{}", ", "),
    )
    record = None
    if operator.vjp and schema.results and is_fixed and not options:
        record = _recorder(operator, compute)
    elif operator.vjp and schema.results:
        record = functools.partial(_record_any, operator, compute)
    scope = _run(
        code,
        **{name: getattr(private, name) for name in ("is_any_autocast_on", "is_old_batch")},
        plain=frozenset([torch.Tensor, torch.nn.Parameter]),
        is_compiling=torch.compiler.is_dynamo_compiling,
        is_watched=private.watch_test(),
        is_grad_enabled=torch.is_grad_enabled,
        count_change=private.increment_version,
        arrays_in=schema.arrays_in,
        changed=schema.changed,
        compute=compute,
        record=record,
        otherwise=otherwise,
        inf=math.inf,
    )
    return scope["call"]  # type: ignore[no-any-return]


def _record_any(operator: Operator, compute: Any, *arguments: Any) -> Any:
    return autograd.compute_and_record(operator, False, arguments, compute)


def _recorder(operator: Operator, compute: Any) -> Any:
    """Returns a function that computes a call and records it, for an operator that always has the same arrays."""
    schema: Schema = operator.schema
    owners = [*schema.arrays, *schema.results]
    kept = [
        owner
        for owner, is_kept in zip(owners, derivatives.are_kept(operator, owners), strict=True)
        if is_kept
    ]
    dropped = [owner for owner in owners if owner not in kept]
    code = _FORWARD_AND_BACKWARD.format(
        arguments=_listed(schema.inputs),
        results=_listed(schema.results, "x{}", ", "),
        outputs=_listed(schema.results),
        kept=_listed(kept),
        notes=_listed(schema.scalars) + _listed(dropped, "x{0}.shape, x{0}.dtype, "),
        noted=_listed(schema.scalars) + _listed(dropped, "shape{0}, dtype{0}, "),
        leave_grads_out="ctx.set_materialize_grads(False)" * bool(schema.saved),
        stand_ins=_listed(dropped, "x{0} = Unsaved(parameters[{0}], shape{0}, dtype{0})", "; "),
        needs_more=bool(schema.saved or schema.broadcasts),
        gradients=_listed(schema.arrays, "g{}, "),
        count=len(schema.arrays),
        have_their_shapes=_listed(
            schema.arrays, "(g{0} is None or getattr(g{0}, 'shape', ()) == x{0}.shape)", " and "
        ),
        all_gradients="".join(f"g{p.position}, " if p in schema.arrays else "None, " for p in schema.inputs),
    )
    scope = _run(
        code,
        compute=compute,
        operator=operator,
        parameters=schema.parameters,
        library=autograd.LIBRARY,
        Unsaved=Unsaved,
        gradients=derivatives.gradients,
        checked=functools.partial(derivatives.checked_gradients, schema),
    )
    methods = {name: staticmethod(scope[name]) for name in ("forward", "backward")}
    function: Any = type("PortableOperator", (autograd.Function,), methods)
    private.call_backward_directly(function)
    return function.apply


def _listed(parameters: Sequence[Parameter], each: str = "x{}, ", between: str = "") -> str:
    return between.join(each.format(parameter.position) for parameter in parameters)


def _run(code: str, **scope: Any) -> dict[str, Any]:
    exec(compile(code, "<opkiln's eager call>", "exec"), scope)
    return scope
