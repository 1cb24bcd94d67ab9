"""Takes back what a build has registered with the dispatcher, so that the next one can load.

Python, TorchScript and the earlier build's own code point into the dispatcher's entry for an operator, so a kernel
that is never called keeps that entry. An entry insists on its first C++ signature, so one whose signature changes
must go. Only a trial process can tell which those are: torch aborts at the first.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import torch

from opkiln import _platform
from opkiln._base.errors import LoadError, OpkilnError
from opkiln._formats import Library
from opkiln._frameworks import LoadContext
from opkiln._frameworks.torch import private, replay

_FINDS_OPERATORS = ("findSchema", "6findOp")


class Build:
    """A library that has registered operators in this process."""

    def __init__(self, library: Library, operators: Collection[str], earlier: Build | None) -> None:
        self.path, self.operators = library.path, operators
        self.module: object = None
        self.history: list[tuple[str, list[str], list[str]]] = earlier.history if earlier else []
        """Each earlier build, and the operators whose entries were kept and freed when it was taken back."""
        self._by_hooks: list[Any] = []

    @contextlib.contextmanager
    def watching_hook(self) -> Iterator[None]:
        """Notes what `register_fake` and the like register, for which torch gives the caller no handle."""
        count = len(private.kept_libraries)
        try:
            yield
        finally:
            namespaces = {operator.partition("::")[0] for operator in self.operators}
            self._by_hooks += [each for each in private.kept_libraries[count:] if each.ns in namespaces]

    def obstacle(self) -> str | None:
        imported = _imports(self.path)
        if not replay.blocks_in(self.path) or any("RegisterOperators" in name for name in imported):
            return "it is stripped, or uses no TORCH_LIBRARY block"
        if any("registerCustomClass" in name for name in imported):
            return "it has a custom class"
        for name, value in vars(self.module).items() if self.module else ():
            if type(value).__name__ == "pybind11_type" and not any(
                "module_local" in each for each in vars(value)
            ):
                return f"it binds the class {name} without py::module_local()"
        return None

    def replace_by(self, library: Library, context: LoadContext, others: dict[str, Any]) -> str | None:
        """Loads the next build in place of this one. Returns what torch would abort with, and then changes nothing.

        `others` is what else is registered, for `replay`.
        """
        kept = sorted({*self.operators, *(self.history[-1][1] if self.history else ())})
        step = (self.path, kept, list[str]())
        while message := context.abort_message(
            replay.reload_again, [others, [*self.history, step]], must_load=True
        ):
            named = re.search(r"(?s)Mismatch in kernel C\+\+ signatures.*?operator: ([\w:.]+)", message)
            if not named or named[1] not in kept:
                return message
            self._require_unused(named[1])
            kept.remove(named[1])
            step[2].append(named[1])
        before = {
            name: _schemas(name) for name in {operator.partition(".")[0] for operator in self.operators}
        }
        packets = {name: _packet(name) for name in before}
        overloads = {name: [getattr(each, x) for x in each.overloads()] for name, each in packets.items()}
        freed = {operator.partition(".")[0] for operator in self.operators if operator not in kept}
        for name in freed:
            _disconnect(name, overloads[name])
        for registered in self._by_hooks:
            private.destroy_library(registered)
        replay.take_back(*step)
        self.history.append(step)
        for operator in set(step[2]).intersection(private.all_operator_names()):
            raise LoadError(
                f"other code has a kernel for {operator}, whose signature has changed. Restart the process."
            )
        _platform.loader().open_library(library.path)
        for name in before.keys() - freed:
            if before[name] != _schemas(name) or not context.is_same_declaration:
                _disconnect(name, overloads[name])
        _forget_compiled(library)
        return None

    def _require_unused(self, operator: str) -> None:
        start = operator.replace("::", "/") + "/"
        libraries = (
            x for x in gc.get_referrers(torch.library.Library) if isinstance(x, torch.library.Library)
        )
        if any(x not in self._by_hooks and private.has_kernel(x, start) for x in libraries):
            why = "Python code has registered something for it outside a hook. Do that in ext.on_load"
        elif any(
            part in name for path in self._paths() for name in _imports(path) for part in _FINDS_OPERATORS
        ):
            why = "an earlier build, which a live autograd graph may still run, calls operators by their signatures"
        else:
            return
        raise LoadError(
            f"the C++ signature of {operator} has changed, and {why}. Restart the process to use the new code."
        )

    def _paths(self) -> list[str]:
        return [self.path, *(path for path, _, _ in self.history)]


@functools.cache
def _imports(path: str) -> list[str]:
    with _platform.open_binary(path) as file:
        return [symbol.name for symbol in file.dynamic_symbols() if not symbol.defined]


def _schemas(name: str) -> list[str]:
    return sorted(map(str, private.schemas_of(name)))


def _packet(name: str) -> Any:
    namespace, _, short = name.partition("::")
    return getattr(getattr(torch.ops, namespace), short)


def _disconnect(name: str, overloads: Collection[Any]) -> None:
    def refuse(*arguments: Any, **named: Any) -> NoReturn:
        raise OpkilnError(
            f"another build has removed this {name}, or changed its declaration. Look it up again, or trace again."
        )

    for overload in overloads:
        private.disconnect(overload, refuse)
    private.forget_packets([name])


def _forget_compiled(library: Library) -> None:
    """Compiled code has the earlier build's fakes, gradients and composite kernels in it, in memory and on disk."""
    if config := sys.modules.get(private.INDUCTOR_CONFIG):
        marked = config.unsafe_marked_cacheable_functions | {
            f"opkiln.{library.record['name']}": library.digest
        }
        config.unsafe_marked_cacheable_functions = marked  # type: ignore[attr-defined]
        if not torch.compiler.is_compiling():
            torch.compiler.reset()
