"""Rewords a compiler's refusal of a kernel's parameter. C++ knows its position, and only the rule its name."""

from __future__ import annotations

import re

# As include/opkiln/detail/signature.h and registration.h have the compilers print them.
_RULE = re.compile(r"opkiln can pass, in (.*)")
_PARAMETER = re.compile(
    r"ParameterNumber<(\d+), (.*?) ?>(?:::is_known)?['\u2019]|with position=(\d+), Type=(.*)\]"
)


def unknown_parameter(place: str, message: str, output: str) -> str | None:
    """Returns a better message if the first error in a compiler's output is about such a parameter."""
    rule, parameter = _RULE.search(message), _PARAMETER.search(output)
    if not rule or not parameter:
        return None
    position, cxx_type = filter(None, parameter.groups())
    return (
        f"{place}: error: {_called(rule[1], int(position))} is {re.sub('on_[cg]pu::', '', cxx_type)}, but must be "
        "opkiln::In<T>, InOut<T>, StridedIn<T>, StridedInOut<T>, Out<T>, Saved<T>, Scratch<T>, a number, an enum or "
        "const char *.\nT is bool, an integer, a float or a std::complex. An input may be in an Optional<...>. "
        "A List<...> holds input arrays, int64_t or double."
    )


def _called(literal: str, position: int) -> str:
    from opkiln._portable import notation

    try:
        rule = notation.parse(re.sub(r'\\+[nt]|\\*"', " ", literal).strip())
    except notation.RuleError:  # it is no literal, or has a mistake of its own
        return f"parameter {position} of the kernel"
    names = list(dict.fromkeys(argument.name for argument in (*rule.inputs, *rule.outputs)))
    name = f", {names[position - 1]!r}," if position <= len(names) else ""
    return f"parameter {position} of {rule.name}{name}"
