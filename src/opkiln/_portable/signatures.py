"""An operator's rule as an `inspect.Signature`, for editors and for code that wraps functions."""

from __future__ import annotations

import inspect

from opkiln._portable import abi
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema


class _Text(str):
    """An annotation that is shown without quotes."""

    __repr__ = str.__str__


def signature_of(schema: Schema, padded: bool) -> inspect.Signature:
    described = inspect.Parameter
    inputs = [
        described(
            parameter.name,
            described.POSITIONAL_OR_KEYWORD,
            default=parameter.default() if parameter.has_default else described.empty,
            annotation=_Text(_annotation(parameter)),
        )
        for parameter in schema.inputs
    ]
    options = [described(name, described.KEYWORD_ONLY, default=None) for name in schema.options]
    returned = ", ".join(
        parameter.name + _brackets(parameter) + ", count[]" * (padded and parameter in schema.bounded)
        for parameter in schema.public
    )
    is_tuple = len(schema.public) > 1 or (padded and ", count[]" in returned)
    return inspect.Signature(
        [*inputs, *options], return_annotation=_Text(f"({returned})" if is_tuple else returned or "None")
    )


def _annotation(parameter: Parameter) -> str:
    if parameter.role == abi.SCALAR:
        text = parameter.kind.__name__
        text = f"list[{text}]{_brackets(parameter)}" if parameter.is_list else text
    else:
        text = f"Array{_brackets(parameter)}"
        text = f"list[{text}]" if parameter.is_list else text
    return f"{text} | None" if parameter.is_optional else text


def _brackets(parameter: Parameter) -> str:
    text = parameter.text.rpartition("=")[0] if parameter.has_default else parameter.text
    return "" if parameter.sizes is None else text[text.index("[") : text.rindex("]") + 1]
