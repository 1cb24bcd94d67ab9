"""Reads a shape rule such as "rms_norm(x[..., d], w[d], eps=1e-6) -> y[..., d]". It is nearly Python."""

from __future__ import annotations

import ast
import functools
import keyword
import re
import sys
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias

from opkiln._base.namedtuple import NamedTuple

Size: TypeAlias = "int | str | tuple[str, Size, Size]"
"""A number, a name, or an operation with its operands: one of + - * /, "min", "max" or "item"."""

MOST_CHARACTERS = 8192
MOST_DEPTH = 100

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Div: "/"}
_EXAMPLE = "Write it like this: name(x[..., d], w[d], eps) -> y[..., d]"
_STRING = r"'[^']*'|\"[^\"]*\""


class RuleError(ValueError):
    def __init__(self, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.column = column


class Argument(NamedTuple):
    name: str
    sizes: tuple[Size | EllipsisType, ...] | None
    """None without brackets: a scalar, an input of any shape, or an output that `ext.shape` decides."""
    bounded_axis: int | None
    """That of the size with `<=`. It is negative if it comes after a `...`."""
    rest: str
    """What its `...` was written as: "..." or "*"."""
    defaults: tuple[Any, ...]
    """Its default, or nothing."""
    text: str
    column: int


class Rule(NamedTuple):
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]

    def meaning(self) -> object:
        """Returns a value that is equal for two rules that differ only in spacing."""
        return [[argument[:5] for argument in side] for side in (self.inputs, self.outputs)]


def on_one_line(text: str) -> str:
    return re.sub(r"\s", " ", text).strip()


def parse(text: str) -> Rule:
    """Parses a rule that is on one line, or raises RuleError."""
    if len(text) > MOST_CHARACTERS:
        raise RuleError(
            f"the rule has {len(text)} characters, but may have {MOST_CHARACTERS}. Shorten its names."
        )
    # Each step from here to Python's parser keeps the length, so that columns stay.
    bare = re.sub(_STRING, lambda string: f"'{' ' * (len(string[0]) - 2)}'", text)
    if odd := re.search(r"[^ -~]|\\", text) or re.search(r'[#":]|<(?!=)|(?<!-)>', bare):
        raise RuleError(f"{odd[0]!r} has no meaning here. {_EXAMPLE}", odd.start())
    for word in re.finditer(r"\w+", bare):
        if keyword.iskeyword(word[0]) and word[0] not in ("True", "False", "None"):
            raise RuleError(f"{word[0]!r} is a keyword of Python. Choose another name.", word.start())
        # Python warns of such a word as `1if`, and reads it as two.
        if word[0][0].isdigit() and re.search("and|else|for|i[fns]|not|or", word[0]):
            raise RuleError(f"{word[0]!r} is neither a number nor a name. {_EXAMPLE}", word.start())
    left, arrow, right = bare.partition("->")
    side = _Side(text, left, 0)
    call = side.tree
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.keywords:
        raise RuleError(f"it must start with the operator's name and its inputs in parentheses. {_EXAMPLE}")
    inputs, outputs = list(map(side.argument, call.args)), []
    if arrow:
        side = _Side(text, right, len(text) - len(right.lstrip()))
        outputs = list(
            map(side.argument, side.tree.elts if isinstance(side.tree, ast.Tuple) else [side.tree])
        )
    _check_order(inputs, outputs)
    return Rule(call.func.id, tuple(inputs), tuple(outputs))


def names_in(size: Size | EllipsisType) -> Iterator[str]:
    """Yields the names that stand for integers, and so not those of lists."""
    if isinstance(size, str):
        yield size
    elif isinstance(size, tuple) and size[0] != "item":
        yield from names_in(size[1])
        yield from names_in(size[2])


def items_in(size: Size | EllipsisType) -> Iterator[tuple[Any, Any]]:
    """Yields the list's name and the index of each such size as `window[0]`."""
    if isinstance(size, tuple):
        yield from [size[1:]] if size[0] == "item" else (*items_in(size[1]), *items_in(size[2]))


def _check_order(inputs: list[Argument], outputs: list[Argument]) -> None:
    for arguments in (inputs, outputs):
        seen, has_defaults = set(), False
        for argument in arguments:
            problem = None
            if argument.name in seen:
                problem = f"{argument.name!r} is named twice. Rename one."
            elif arguments is inputs and argument.bounded_axis is not None:
                problem = "only an output's size may have a <=. Remove it."
            elif arguments is outputs and argument.defaults:
                problem = "an output has no default. Remove it."
            elif has_defaults and not argument.defaults:
                problem = f"the inputs with a default must come last. {_EXAMPLE}"
            if problem:
                raise RuleError(problem, argument.column)
            seen.add(argument.name)
            has_defaults = bool(argument.defaults)


class _Side:
    """The text before the arrow, or after it."""

    def __init__(self, whole: str, text: str, start: int) -> None:
        self._whole, self._start = whole, start
        if parentheses := re.search(r"\w *\( *\)", text if start else text.partition("(")[2]):
            raise RuleError("a shape goes in square brackets.", whole.find(parentheses[0], start))
        # A call stands in for `x[]`, a slice for `<=`, a comparison for a default, and a name for `*`.
        python = re.sub(r"\[( *)\]", r"(\1)", text.strip()).replace("<=", " :").replace("=", "<")
        python = re.sub(r"([\[,] *)\*(?= *[,\]])", r"\1_", python)
        try:
            self.tree = ast.parse(python, mode="eval").body
        except SyntaxError as error:
            column = start + (error.offset - 1 if error.offset else len(text.strip()))
            raise RuleError(f"{error.msg.partition('. Perhaps')[0]}. {_EXAMPLE}", max(0, column)) from None
        except (RecursionError, MemoryError):  # how Python's parser says that it is too deep
            raise RuleError(f"it nests more than {MOST_DEPTH} deep. Simplify it.", start) from None

    def argument(self, whole: ast.expr) -> Argument:
        node, defaults = whole, []
        if isinstance(whole, ast.Compare) and len(whole.ops) == 1 and isinstance(whole.ops[0], ast.Lt):
            node, defaults = whole.left, [self._default(whole.comparators[0])]
        sizes: tuple[Size | EllipsisType, ...] | None = None
        named, bounded_axis, rest = node, None, "..."
        if isinstance(node, ast.Call) and not node.args and not node.keywords:
            named, sizes = node.func, ()
        elif isinstance(node, ast.Subscript):
            named, (sizes, bounded_axis, rest) = node.value, self._shape(node)
        if not isinstance(named, ast.Name) or self._text_of(named) == "*":
            self._refuse(node, "expected a name, and for an array its shape in square brackets: x[n, 3].")
        return Argument(
            named.id, sizes, bounded_axis, rest, tuple(defaults), self._text_of(whole), self._column_of(whole)
        )

    def _shape(self, node: ast.Subscript) -> tuple[tuple[Size | EllipsisType, ...], int | None, str]:
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        sizes: list[Size | EllipsisType] = []
        bounded, rest = [], "..."
        for axis, item in enumerate(items):
            if isinstance(item, ast.Slice) and item.upper and not item.lower and not item.step:
                bounded.append(axis - len(items) if ... in sizes else axis)
                sizes.append(self._size(item.upper))
            elif self._text_of(item) in ("...", "*"):
                rest = self._text_of(item)
                sizes.append(...)
            else:
                sizes.append(self._size(item))
        if sizes.count(...) > 1:
            self._refuse(node, "a shape may have only one '...' or '*'. Name the other sizes.")
        if len(bounded) > 1:
            self._refuse(node, "a shape may have only one <=. Give the other sizes exactly.")
        return tuple(sizes), bounded[0] if bounded else None, rest

    def _default(self, node: ast.expr) -> Any:
        text = self._text_of(node)
        if re.fullmatch(_STRING, text):
            return text[1:-1]
        if isinstance(node, ast.Constant) and node.value is None:
            return None
        is_list = isinstance(node, ast.Tuple | ast.List)
        numbers = tuple(map(self._number, getattr(node, "elts", [node])))
        return numbers if is_list else numbers[0]

    def _number(self, node: ast.expr) -> float:
        if isinstance(node, ast.Name) and node.id in ("true", "false"):
            return node.id == "true"
        sign = isinstance(node, ast.UnaryOp) and {ast.USub: -1, ast.UAdd: 1}.get(type(node.op))
        digits = node.operand if isinstance(node, ast.UnaryOp) and sign else node
        number = digits.value if isinstance(digits, ast.Constant) else None
        if not isinstance(number, int | float) or abs(number) > sys.float_info.max:
            self._refuse(
                node, "a default must be a finite number, true, false, a string, None or a list of numbers."
            )
        return sign * number if sign else number

    def _size(self, node: ast.expr, depth: int = 0) -> Size:
        if depth > MOST_DEPTH:
            self._refuse(node, f"it nests more than {MOST_DEPTH} deep. Simplify it.")
        if isinstance(node, ast.Name) and self._text_of(node) != "*":
            return node.id
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**63:
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return (
                _OPERATORS[type(node.op)],
                self._size(node.left, depth + 1),
                self._size(node.right, depth + 1),
            )
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
            if isinstance(index := self._size(node.slice, depth + 1), int):
                return "item", node.value.id, index
        elif isinstance(node, ast.Call) and len(node.args) > 1 and not node.keywords:
            name, operands = getattr(node.func, "id", ""), node.args
            if name in ("min", "max"):
                sizes = [self._size(operand, depth + len(operands) - 1) for operand in operands]
                return functools.reduce(lambda left, right: (name, left, right), sizes)
        self._refuse(
            node,
            "a size is made of names, whole numbers, + - * /, min, max and a list's item such as window[0]. "
            "For another, leave the brackets out, and give the shape with @ext.shape.",
        )

    def _column_of(self, node: ast.expr) -> int:
        return self._start + node.col_offset

    def _text_of(self, node: ast.expr) -> str:
        return self._whole[self._column_of(node) : self._start + (node.end_col_offset or 0)]

    def _refuse(self, node: ast.expr, problem: str) -> NoReturn:
        raise RuleError(problem, self._column_of(node))
