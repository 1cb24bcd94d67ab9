"""What lets a tracing compiler, such as torch.compile, meet something that is not loaded yet."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])


def runs_while_tracing(function: _Function) -> _Function:
    """Does what torch.compiler.assume_constant_result does, without the seconds that importing it takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def unchanged_by_paddle(function: _Function) -> _Function:
    """Does what paddle.jit.not_to_static does, without importing Paddle: `to_static` calls it as it is written."""
    vars(function)["___jit_transform_options___"] = SimpleNamespace(
        need_transform=lambda mode: mode.name != "AST", need_capture_control_flow=bool
    )
    return function
