"""The lazy side of an extension: its hooks, its library once loaded, and `ops`."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from opkiln._errors import LoadError, did_you_mean
from opkiln._forks import is_importing_for_opkiln, registering
from opkiln._graph import walk
from opkiln._spec.request import Request
from opkiln._threads import package_of, stack_of
from opkiln._tracing import runs_while_tracing

if TYPE_CHECKING:
    from opkiln._frameworks.base import Formulas
    from opkiln._loader import Loaded
    from opkiln._resolve import Known

Hook = Callable[[Any], object]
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
        if _is_special(name) or (not self.__handle.visible() and _is_a_look(name, sys._getframe(1))):
            raise AttributeError(name)
        return self.__handle.operator(name)

    def __dir__(self) -> list[str]:
        loaded = self.__handle.visible()
        return sorted(loaded.opened.names) if loaded else []

    def __repr__(self) -> str:
        state = ", ".join(dir(self)) if self.__handle.visible() else "not loaded yet"
        return f"<operators of {self.__handle.request.name!r}: {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__handle, "ops")


class Handle:
    def __init__(
        self,
        request: Request,
        hooks: Iterable[Hook] = (),
        depends: Sequence[Handle] = (),
        formulas: Formulas | None = None,
    ) -> None:
        self.request, self.depends = request, depends
        self.formulas = dict(formulas or {})
        self.ops = Operators(self)
        self.hooks: dict[Hashable, Hook] = {}
        self.loaded: Loaded | None = None
        """Set only once every hook has finished."""
        self.origin: str | None = None
        self._failed: Hashable = None
        self._hooked: Loaded | None = None
        """The library whose hooks were begun last."""
        self._in_hooks = threading.local()
        for hook in hooks:
            self.add_hook(hook)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.request, list(self.hooks.values()), self.depends, self.formulas)

    def visible(self) -> Loaded | None:
        """A hook's own thread sees the library before the others do."""
        return getattr(self._in_hooks, "loaded", None) or self.loaded

    def operator(self, name: str) -> Any:
        loaded = self.visible() or self.load(force=False)
        if name not in loaded.opened.names:
            raise AttributeError(_unknown_operator(self.request, name, loaded))
        operator = loaded.operator(name)
        with loaded.for_hooks():
            if loaded is self.loaded:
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
        # The loader would load the dependencies' libraries, but it knows no hooks.
        handles = walk([self], lambda handle: handle.depends)
        return [handle._load_alone(force and handle is self, known) for handle in handles][-1]

    def _load_alone(self, force: bool, known: Known) -> Loaded:
        from opkiln import _loader
        from opkiln._settings import read_settings

        loaded, library = _loader.load(self.request, read_settings(), force, known)
        self._activate(loaded)
        if force or loaded is not self.loaded:
            self.origin = library.origin
        self._run_hooks(loaded)
        return loaded

    def add_hook(self, hook: Hook) -> None:
        if any(_is_same_hook(hook, other) for other in self.hooks.values()):
            return
        # An equal declaration, as in a reloaded module, gives its hooks the same identities.
        name = _name_of(hook)
        identity: Hashable = (name, sum(_name_of(other) == name for other in self.hooks.values()))
        if self._failed in self.hooks and _name_of(self.hooks[self._failed]) == name:
            identity, self._failed = self._failed, None  # the corrected definition of a hook that raised
        self.hooks[identity] = hook
        if self._hooked:
            with self._hooked.for_hooks():  # a load in another thread ends first
                if self.loaded:
                    self._run_hooks(self.loaded)

    def add_formula(self, kind: str, name: str, function: Callable[..., Any]) -> None:
        self.formulas[kind, name] = function
        if loaded := self.visible():
            self._activate(loaded)

    def _activate(self, loaded: Loaded) -> None:
        if loaded.opened.activate:
            try:
                with registering():
                    loaded.opened.activate(self.request, self.formulas, self.ops)
            except LoadError as error:
                raise LoadError(f"cannot load extension {self.request.name!r}: {error}") from None

    def _run_hooks(self, loaded: Loaded) -> None:
        self._hooked = loaded
        with loaded.for_hooks():
            outer = getattr(self._in_hooks, "loaded", None)
            if loaded is not self.loaded or not loaded.finished_hooks.issuperset(self.hooks):
                self._hide_operators()
            self._in_hooks.loaded = loaded
            try:
                # A hook may add another.
                while pending := [identity for identity in list(self.hooks) if loaded.awaits(identity)]:
                    self._failed = None
                    try:
                        loaded.run_hook(pending[0], self.hooks[pending[0]], self.ops)
                    except Exception:
                        self._failed = pending[0]
                        raise
            finally:
                self._in_hooks.loaded = outer
            if outer is None and not loaded.running_hooks:
                self.loaded = loaded

    def _hide_operators(self) -> None:
        self.loaded = None
        for name in [name for name in vars(self.ops) if not _is_special(name)]:
            del vars(self.ops)[name]


def _is_special(name: str) -> bool:
    return name.startswith("_Operators__") or (name.startswith("__") and name.endswith("__"))


def _is_no_module_of_the_program(frame: FrameType) -> bool:
    return frame.f_code.co_name != "<module>" or package_of(frame) in ("opkiln", *sys.stdlib_module_names)


def _is_a_look(name: str, caller: FrameType) -> bool:
    """Whether a notebook, debugger or test runner is asking what kind of thing `ops` is."""
    is_protocol = name.startswith(("_ipython_", "_repr_")) and name.endswith("_")
    return is_protocol or package_of(caller) in _INSPECTORS


def _name_of(hook: Hook) -> Hashable:
    name, code = getattr(hook, "__qualname__", type(hook).__qualname__), getattr(hook, "__code__", None)
    is_anonymous = code and name.rpartition(".")[2] in ("<lambda>", "_")
    return (
        getattr(hook, "__module__", None),
        name,
        (code.co_code, code.co_names) if code and is_anonymous else None,
    )


def _is_same_hook(hook: Hook, other: Hook) -> bool:
    """A definition that is run again, as in a notebook, is the same hook unless it has captured something."""
    if not isinstance(hook, FunctionType) or not isinstance(other, FunctionType):
        return hook == other
    captures = hook.__closure__ or hook.__defaults__ or hook.__kwdefaults__
    return hook is other or (
        not captures and hook.__code__ == other.__code__ and _name_of(hook) == _name_of(other)
    )


def _unknown_operator(request: Request, name: str, loaded: Loaded) -> str:
    names = sorted(loaded.opened.names)
    listing = f" It has: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}." if names else ""
    hint = did_you_mean(name, names) or f"{listing} {loaded.opened.how_to_export}"
    if request.public_headers:
        hint += f" This extension exports only what {(request.family or request.name).upper()}_API marks."
    return f"extension {request.name!r} has no operator {name!r}.{hint}"
