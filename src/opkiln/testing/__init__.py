"""Tests for a portable operator, made from its rule and one example."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from opkiln._base.errors import DeclarationError
from opkiln._platform import require_linux
from opkiln._portable.operators import Function
from opkiln.testing import _calls, _derivatives, _frameworks, _kernels
from opkiln.testing._compare import Comparer, Failure

__all__ = ["check"]


def check(
    op: Callable[..., Any],
    /,
    *example_args: Any,
    reference: Callable[..., Any] | None = None,
    valid: Callable[..., Any] | None = None,
    frameworks: Iterable[str] | None = None,
    tolerance: float | None = None,
    **example_keywords: Any,
) -> None:
    """Calls an operator on many inputs like the example. Raises AssertionError with the smallest call that fails.

    `reference` takes the operator's inputs and returns what it should. `valid` takes them too, and returns False for
    a call that is not to be made, True, or a tuple of corrected inputs. `frameworks` are by default all installed.
    """
    __tracebackhide__ = True
    require_linux("opkiln.testing.check, which compiles the operator with checks,")
    if not isinstance(op, Function):
        raise DeclarationError(f"check needs a portable operator, such as ext.ops.NAME, not {op!r}.")
    names = [name for name in _frameworks.KINDS if importlib.util.find_spec(name)]
    names = names if frameworks is None else [frameworks] if isinstance(frameworks, str) else list(frameworks)
    for name in set(names) - {*_frameworks.KINDS, "numpy"}:
        raise DeclarationError(
            f"check knows no framework {name!r}. Choose from {', '.join(_frameworks.KINDS)}."
        )
    operator = op._operator
    given = operator.schema.bind(example_args, example_keywords)
    own = _frameworks.of_example(operator.schema.arrays_in(given))
    twins = _kernels.twins_of(operator)
    calls = _calls.Calls(twins, _frameworks.as_numpy(operator.schema, given, own), valid).all()
    comparer, passed = Comparer(operator.schema, tolerance), []
    try:
        for call, results in _kernels.results_of(twins, calls, comparer):
            if reference:
                comparer.require_same(call, results, own.reference(reference, call), "the reference")
            passed.append((call, results))
        for framework in (_frameworks.KINDS[name]() for name in names if name != "numpy"):
            _frameworks.check(framework, operator, passed, comparer)
            _derivatives.check(framework, operator, twins, [call for call, _ in passed])
    except Failure as failure:
        error = AssertionError(failure.text(operator.schema))
        vars(error)["arguments"] = tuple(failure.call.arguments[: len(operator.schema.inputs)])
        raise error from failure.__cause__
