"""The short way for plain tensors in eager mode.

An operator with a formula or an InOut has a kernel for autograd in Python, and going from Python through the dispatcher
to that doubles a call's time. So where no transform, mode or tracer is at work, this does the kernel's job first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from opkiln._frameworks.torch import private
from opkiln._portable.bindings.torch import autograd
from opkiln._portable.bindings.torch.definitions import UNRECORDED
from opkiln._portable.bindings.torch.names import Name
from opkiln._portable.operators import Bound
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema

Pick = Callable[[Sequence[Any], Any, bool], Any]
"""Takes a call's arguments, what the dispatcher has returned, and whether the call is padded."""

_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])


def caller(name: Name, pick: Pick, otherwise: Bound) -> Bound:
    """Returns a function for arguments whose scalars are checked. It leaves all but plain calls to `otherwise`."""
    operator, schema = name.operator, name.operator.schema
    if schema.bounded:
        return otherwise
    compute = private.builtin_of(name.overloads(UNRECORDED)[0])
    arrays_in, changed_in = _getter(schema, schema.arrays), schema.changed and _getter(schema, schema.changed)
    picks = schema.public != schema.results
    # Each is looked up once, since a call has a microsecond for all of this.
    count_modes, has_mode, is_tracing = (
        private.count_dispatch_modes,
        private.has_function_mode,
        private.is_tracing,
    )
    are_transforms_active, is_in_forward_mode = private.are_transforms_active, private.is_in_forward_mode
    is_profiling, is_grad_enabled, count_change = (
        private.is_profiling,
        torch.is_grad_enabled,
        private.increment_version,
    )

    def call(arguments: Sequence[Any], padded: bool) -> Any:
        arrays, is_wanted = arrays_in(arguments), False
        for array in arrays:
            if type(array) not in _PLAIN:
                return otherwise(arguments, padded)
            if array.requires_grad:
                is_wanted = True
        if (
            count_modes()
            or has_mode()
            or are_transforms_active()
            or is_tracing()
            or is_profiling()
            or is_in_forward_mode()
        ):
            return otherwise(arguments, padded)
        if is_wanted and is_grad_enabled():
            if not operator.vjp or not schema.results or private.is_any_autocast_on():
                return otherwise(arguments, padded)
            found = autograd.compute_and_record(operator, padded, arguments, arrays, compute)
        else:
            if changed_in:
                count_change(changed_in(arguments))
            found = compute(*arguments)
        return pick(arguments, found, padded) if picks else found

    return call


def _getter(schema: Schema, among: Sequence[Parameter]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns what `schema.arrays_in` does for some parameters, as a quicker function if there is one."""
    if not among or any(parameter not in schema.certain for parameter in among):
        return functools.partial(schema.arrays_in, among=among)
    first, *others = (parameter.position for parameter in among)
    return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
