"""Reads a shape rule such as "rms_norm(x[..., d], w[d], eps=1e-6) -> y[..., d]". It is nearly Python."""

from __future__ import annotations

import ast
import keyword
import math
import re
from collections.abc import Iterator
from types import EllipsisType
from typing import NoReturn, TypeAlias

from opkiln._base.namedtuple import NamedTuple

Size: TypeAlias = "int | str | tuple[str, Size, Size]"
"""A number, a name, or an operator with its operands."""

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "/", ast.Div: "/"}
_EXAMPLE = "Write it like this: name(x[..., d], w[d], eps) -> y[..., d]"


class RuleError(ValueError):
    def __init__(self, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.column = column


class Argument(NamedTuple):
    name: str
    sizes: tuple[Size | EllipsisType, ...] | None
    """None without brackets: a scalar, an input of any shape, or an output that `ext.shape` decides."""
    default: bool | int | float | None
    text: str
    column: int


class Rule(NamedTuple):
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]

    def meaning(self) -> object:
        """Returns a value that is equal for two rules that differ only in spacing."""
        return [[(a.name, a.sizes, a.default) for a in side] for side in (self.inputs, self.outputs)]


def on_one_line(text: str) -> str:
    return re.sub(r"\s", " ", text).strip()


def parse(text: str) -> Rule:
    """Parses a rule that is on one line, or raises RuleError."""
    if odd := re.search(r"[^ -~]|[#'\"\\]", text):
        raise RuleError(f"{odd[0]!r} has no meaning here. {_EXAMPLE}", odd.start())
    for word in re.finditer(r"\w+", text):
        if keyword.iskeyword(word[0]) and word[0] not in ("True", "False"):
            raise RuleError(f"{word[0]!r} is a keyword of Python. Choose another name.", word.start())
    left, arrow, right = text.partition("->")
    side = _Side(text, left, 0)
    call = side.tree
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise RuleError(f"it must start with the operator's name and its inputs in parentheses. {_EXAMPLE}")
    inputs = [*map(side.argument, call.args), *map(side.defaulted, call.keywords)]
    outputs = []
    if arrow:
        side = _Side(text, right, len(text) - len(right.lstrip()))
        outputs = list(
            map(side.argument, side.tree.elts if isinstance(side.tree, ast.Tuple) else [side.tree])
        )
    for arguments in (inputs, outputs):
        for index, argument in enumerate(arguments):
            if any(other.name == argument.name for other in arguments[:index]):
                raise RuleError(f"{argument.name!r} is named twice. Rename one.", argument.column)
    return Rule(call.func.id, tuple(inputs), tuple(outputs))


def names_in(size: Size | EllipsisType) -> Iterator[str]:
    if isinstance(size, str):
        yield size
    elif isinstance(size, tuple):
        yield from names_in(size[1])
        yield from names_in(size[2])


class _Side:
    """The text before the arrow, or after it."""

    def __init__(self, whole: str, text: str, start: int) -> None:
        self._whole, self._start = whole, start
        # Python has no empty subscript. A call of the same length stands in, so that columns stay.
        if parentheses := re.search(r"\w *\( *\)", text if start else text.partition("(")[2]):
            raise RuleError("a shape goes in square brackets.", whole.index(parentheses[0], start))
        try:
            self.tree = ast.parse(re.sub(r"\[( *)\]", r"(\1)", text.strip()), mode="eval").body
        except SyntaxError as error:
            column = start + (error.offset - 1 if error.offset else len(text.strip()))
            problem = error.msg.partition(". Perhaps")[0]
            if "follows keyword" in problem:
                problem = "the inputs with a default must come last"
            raise RuleError(f"{problem}. {_EXAMPLE}", column) from None

    def argument(self, node: ast.expr) -> Argument:
        sizes: tuple[Size | EllipsisType, ...] | None = None
        named = node
        if isinstance(node, ast.Call) and not node.args and not node.keywords:
            named, sizes = node.func, ()
        elif isinstance(node, ast.Subscript):
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            named = node.value
            sizes = tuple(... if getattr(item, "value", None) is ... else self._size(item) for item in items)
            if sizes.count(...) > 1:
                self._refuse(node, "a shape may have only one '...'. Name the other sizes.")
        if not isinstance(named, ast.Name):
            self._refuse(node, "expected a name, and for an array its shape in square brackets: x[n, 3].")
        return Argument(named.id, sizes, None, self._text_of(node), self._start + node.col_offset)

    def defaulted(self, node: ast.keyword) -> Argument:
        text = self._text_of(node.value)
        try:
            default = (
                {"true": True, "false": False}[text]
                if text.isalpha() and text.islower()
                else ast.literal_eval(text)
            )
        except (ValueError, KeyError, SyntaxError):
            default = None
        if not node.arg or not isinstance(default, int | float) or not math.isfinite(default):
            self._refuse(node.value, "a default must be a finite number, true or false.")
        return Argument(node.arg, None, default, self._text_of(node), self._start + node.col_offset)

    def _size(self, node: ast.expr) -> Size:
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**63:
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)], self._size(node.left), self._size(node.right)
        self._refuse(
            node,
            "a size is made of names, whole numbers and + - * /. "
            "For another, leave the brackets out, and give the shape with @ext.shape.",
        )

    def _text_of(self, node: ast.expr | ast.keyword) -> str:
        return self._whole[self._start + node.col_offset : self._start + (node.end_col_offset or 0)]

    def _refuse(self, node: ast.expr, problem: str) -> NoReturn:
        raise RuleError(problem, self._start + node.col_offset)
