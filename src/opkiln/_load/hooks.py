"""All of the state of `on_load` hooks: which there are, which have run, and who may see the operators."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from opkiln._base.threads import at_fork, exclusive

if TYPE_CHECKING:
    from opkiln._load.registry import Loaded

Hook = Callable[[Any], object]

# These belong to a library, since equal declarations share one.
_finished: set[tuple[Loaded, Hashable]] = set()
_running: dict[tuple[Loaded, Hashable], int] = {}
"""The thread of each."""


def lock_for(loaded: Loaded) -> contextlib.AbstractContextManager[None]:
    """Returns the hooks' lock. All builds of an extension share it, since one handle has each in turn."""
    return exclusive(f"running the hooks of extension {loaded.request.name!r}")


class Hooks:
    """The hooks of one extension. Each runs once for each library, before other threads see that library."""

    def __init__(self, ops: object, hide_operators: Callable[[], None]) -> None:
        self._ops, self._hide_operators = ops, hide_operators
        self.functions: dict[Hashable, Hook] = {}
        self.published: Loaded | None = None
        """The library, once every hook has finished."""
        self._failed: Hashable = None
        self._begun: Loaded | None = None
        """The library whose hooks were begun last."""
        self._in_hook = threading.local()

    def visible(self) -> Loaded | None:
        """Returns the library for this thread. A hook's own thread sees it before the others do."""
        return getattr(self._in_hook, "loaded", None) or self.published

    def add(self, hook: Hook) -> None:
        """Adds a hook, and runs it now if the library is loaded."""
        with exclusive("adding a hook"):
            if not any(_is_same_hook(hook, other) for other in self.functions.values()):
                self._note(hook)
        # Also for a known hook, which another thread may have added just now.
        if self._begun:
            with lock_for(self._begun):  # a load in another thread ends first
                if self.published:
                    self.run(self.published)

    def _note(self, hook: Hook) -> None:
        # An equal declaration, as in a reloaded module, gives its hooks the same identities.
        name = _name_of(hook)
        identity: Hashable = (name, sum(_name_of(other) == name for other in self.functions.values()))
        if self._failed in self.functions and _name_of(self.functions[self._failed]) == name:
            identity, self._failed = self._failed, None  # the corrected definition of a hook that raised
        self.functions[identity] = hook

    def run(self, loaded: Loaded) -> None:
        """Runs the hooks that this library has not had, and then publishes it."""
        self._begun = loaded
        with lock_for(loaded):
            outer = getattr(self._in_hook, "loaded", None)
            if loaded is not self.published or any(
                (loaded, each) not in _finished for each in [*self.functions]
            ):
                self.published = None
                self._hide_operators()
            self._in_hook.loaded = loaded
            try:
                while pending := self._pending(loaded):  # a hook may add another
                    self._run_one(loaded, pending[0])
            finally:
                self._in_hook.loaded = outer
            if outer is None and not any(library is loaded for library, _ in list(_running)):
                self.published = loaded

    def _pending(self, loaded: Loaded) -> list[Hashable]:
        runs = ((loaded, identity) for identity in list(self.functions))
        return [run[1] for run in runs if run not in _finished and run not in _running]

    def _run_one(self, loaded: Loaded, identity: Hashable) -> None:
        self._failed = None
        try:
            _running[loaded, identity] = threading.get_ident()
            registration = loaded.opened.registration
            with registration.watching_hook() if registration else contextlib.nullcontext():
                self.functions[identity](self._ops)
            _finished.add((loaded, identity))
        except Exception:
            self._failed = identity
            raise
        finally:
            _running.pop((loaded, identity), None)


def _name_of(hook: Hook) -> Hashable:
    name, code = getattr(hook, "__qualname__", type(hook).__qualname__), getattr(hook, "__code__", None)
    is_anonymous = code and name.rpartition(".")[2] in ("<lambda>", "_")
    return (
        getattr(hook, "__module__", None),
        name,
        (code.co_code, code.co_names) if code and is_anonymous else None,
    )


def _is_same_hook(hook: Hook, other: Hook) -> bool:
    """Tells whether two hooks are one. A definition run again, as in a notebook, is, unless it captured something."""
    if not isinstance(hook, FunctionType) or not isinstance(other, FunctionType):
        return hook == other
    captures = hook.__closure__ or hook.__defaults__ or hook.__kwdefaults__
    return hook is other or (
        not captures and hook.__code__ == other.__code__ and _name_of(hook) == _name_of(other)
    )


def _forget_other_threads() -> None:
    """Forgets the hooks that other threads were running at a fork: they never end in the child, so they rerun."""
    for run in [run for run, thread in _running.items() if thread != threading.get_ident()]:
        del _running[run]


at_fork(after_in_child=_forget_other_threads)
