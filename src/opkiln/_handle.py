"""The lazy side of an extension: its hooks, its library once loaded, and `ops`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from opkiln._base.errors import LoadError, did_you_mean
from opkiln._base.forks import is_importing_for_opkiln, registering
from opkiln._base.graph import walk
from opkiln._base.threads import package_of, stack_of
from opkiln._base.tracing import runs_while_tracing
from opkiln._load.hooks import Hook, Hooks, lock_for
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks import Callbacks
    from opkiln._load.registry import Loaded
    from opkiln._resolve import Known


_INSPECTORS = (
    "IPython", "ipykernel", "jedi", "marimo", "rich", "spyder_kernels", "_pydevd_bundle", "_pydev_bundle",
    "debugpy", "inspect", "pydoc", "rlcompleter", "doctest", "_pytest",
)  # fmt: skip


class Operators(ModuleType):
    """An extension's operators, by name. The first read of one loads the extension.

    It is a module because torch.compile really reads a module's attribute, where it would trace the load.
    """

    def __init__(self, handle: Handle) -> None:
        super().__init__(f"opkiln.operators.{handle.request.name}")
        self.__handle = handle

    def __getattr__(self, name: str) -> Any:
        is_exported = name == "__version__" and name in dir(self)
        if (_is_special(name) and not is_exported) or (
            not self.__handle.hooks.visible() and _is_a_look(name, sys._getframe(1))
        ):
            raise AttributeError(name)
        return self.__handle.operator(name)

    def __dir__(self) -> list[str]:
        loaded = self.__handle.hooks.visible()
        return sorted(loaded.opened.names) if loaded else []

    def __repr__(self) -> str:
        state = ", ".join(dir(self)) if self.__handle.hooks.visible() else "not loaded yet"
        return f"<operators of {self.__handle.request.name!r}: {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__handle, "ops")


class Handle:
    """What changes in an extension. Pickles name this class and its arguments."""

    def __init__(
        self,
        request: Request,
        hooks: Iterable[Hook] = (),
        depends: Sequence[Handle] = (),
        callbacks: Callbacks | None = None,
    ) -> None:
        self.request, self.depends = request, depends
        self.callbacks = dict(callbacks or {})
        self.ops = Operators(self)
        self.origin: str | None = None
        self.hooks = Hooks(self.ops, self._hide_operators)
        for hook in hooks:
            self.hooks.add(hook)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.request, list(self.hooks.functions.values()), self.depends, self.callbacks)

    def operator(self, name: str) -> Any:
        loaded = self.hooks.visible() or self.load(force=False)
        if name not in loaded.opened.names:
            raise AttributeError(_unknown_operator(self.request, name, loaded))
        operator = loaded.operator(name)
        with lock_for(loaded):
            if loaded is self.hooks.published and not _is_special(name):
                vars(self.ops)[name] = operator  # later reads never come here
            return operator

    @runs_while_tracing
    def refresh(self, force: bool) -> None:
        self.load(force)

    def load(self, force: bool) -> Loaded:
        # Python cannot import while the same thread is in the middle of that import.
        if is_importing_for_opkiln(
            itertools.takewhile(_is_no_module_of_the_program, stack_of(sys._getframe()))
        ):
            raise LoadError(
                f"cannot load extension {self.request.name!r} from code that has interrupted this thread's "
                "first load, such as a signal handler. Call load() before such code can run."
            )
        known: Known = {}
        # The registry would load the dependencies' libraries, but it knows no hooks.
        handles = walk([self], lambda handle: handle.depends)
        return [handle._load_alone(force and handle is self, known) for handle in handles][-1]

    def _load_alone(self, force: bool, known: Known) -> Loaded:
        from opkiln._base.settings import read_settings
        from opkiln._load import registry

        loaded, library = registry.load(self.request, read_settings(), force, known)
        self._activate(loaded)
        if force or loaded is not self.hooks.published:
            self.origin = library.origin
        self.hooks.run(loaded)
        return loaded

    def add_callback(self, kind: str, name: str, function: Callable[..., Any], saves: object = None) -> None:
        self.callbacks[kind, name] = function
        if saves is not None:
            self.callbacks["saves", name] = saves
        elif kind == "vjp":
            self.callbacks.pop(("saves", name), None)
        if loaded := self.hooks.visible():
            self._activate(loaded)

    def _activate(self, loaded: Loaded) -> None:
        if loaded.opened.activate:
            try:
                with registering():
                    loaded.opened.activate(self.request, self.callbacks, self.ops)
            except LoadError as error:
                raise LoadError(f"cannot load extension {self.request.name!r}: {error}") from None

    def _hide_operators(self) -> None:
        for name in [name for name in list(vars(self.ops)) if not _is_special(name)]:
            del vars(self.ops)[name]


def _is_special(name: str) -> bool:
    return name.startswith("_Operators__") or (name.startswith("__") and name.endswith("__"))


def _is_no_module_of_the_program(frame: FrameType) -> bool:
    return frame.f_code.co_name != "<module>" or package_of(frame) in ("opkiln", *sys.stdlib_module_names)


def _is_a_look(name: str, caller: FrameType) -> bool:
    """Tells whether a notebook, debugger or test runner is asking what kind of thing `ops` is."""
    is_protocol = name.startswith(("_ipython_", "_repr_")) and name.endswith("_")
    return is_protocol or package_of(caller) in _INSPECTORS


def _unknown_operator(request: Request, name: str, loaded: Loaded) -> str:
    names = sorted(loaded.opened.names)
    listing = f" It has: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}." if names else ""
    hint = did_you_mean(name, names) or f"{listing} {loaded.opened.how_to_export}"
    if request.public_headers:
        hint += f" This extension exports only what {(request.family or request.name).upper()}_API marks."
    return f"extension {request.name!r} has no operator {name!r}.{hint}"
