"""Opens a library for Paddle."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from paddle.base import core
from paddle.base.framework import OpProtoHolder

from opkiln import _platform
from opkiln._base.errors import LoadError
from opkiln._formats import Library
from opkiln._frameworks import LoadContext, Opened, modules
from opkiln._frameworks.paddle.wrapper import wrap


def claims(library: Library) -> Collection[str]:
    return [_claim(name) for name in library.record["contents"]["operators"] or ()]


def open_library(library: Library, context: LoadContext) -> Opened:
    contents = library.record["contents"]
    known = OpProtoHolder.instance().op_proto_map
    adopted = _platform.loader().is_loaded(library.path)
    if not adopted:
        _require_free(library, context, known)
    # Paddle's own dlopen binds lazily, so a missing symbol would kill the process at the first call.
    _platform.loader().open_library(library.path)
    added = core.load_op_meta_info_and_register_op(library.path) if contents["operators"] != [] else []
    OpProtoHolder.instance().update_op_proto(added)
    operators = contents["operators"] or added or (_named_in(library, known) if adopted else [])
    module = modules.import_module(library) if contents["module"] else None

    def find(name: str) -> Any:
        return wrap(name) if name in operators else getattr(module, name)

    names = [*operators, *(modules.public_names(module) if module else ())]
    return Opened(names, find, "Define it with PD_BUILD_OP.", module, list(map(_claim, operators)))


def _require_free(library: Library, context: LoadContext, known: Collection[str]) -> None:
    operators = library.record["contents"]["operators"]
    if operators is not None:
        taken = [name for name in operators if name in known]
    else:
        aborts = context.abort_message() is not None
        taken = (_named_in(library, known) or ["(its name was stripped)"]) if aborts else []
    if taken:
        claim = _claim(taken[0])
        raise LoadError(
            f"it registers {claim}, which {context.owner_of(claim) or 'Paddle or other code'} "
            "has registered in this process, and Paddle would abort. "
            "Load only one of the two, or rename the operator. After an edit, restart the process."
        )


def _named_in(library: Library, known: Collection[str]) -> list[str]:
    """Returns the registered custom operators whose names are in a stripped library."""
    from opkiln._frameworks.literals import Literals

    def is_custom(name: str) -> bool:
        try:
            core.eager._get_custom_operator_inplace_map(name)
        except (ValueError, RuntimeError):
            return False
        return True

    literals = Literals(library.path)
    return [name for name in known if literals.has_start_of(name) and is_custom(name)]


def _claim(name: str) -> str:
    return f"the operator {name!r}"
