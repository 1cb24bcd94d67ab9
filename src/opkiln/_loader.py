"""The one registry of what is loaded in this process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

from opkiln._cache import digest
from opkiln._cache.location import readable_stores
from opkiln._errors import LoadError
from opkiln._forks import registering
from opkiln._frameworks.base import Framework, Opened
from opkiln._graph import walk
from opkiln._host import linker
from opkiln._resolve import Known, Resolved, resolve
from opkiln._settings import Settings
from opkiln._spec.request import Request
from opkiln._threads import exclusive
from opkiln._variants import Library, host_for, objections


class Loaded:
    def __init__(self, request: Request, library: Library, opened: Opened) -> None:
        self.request, self.library, self.opened = request, library, opened
        self.finished_hooks: set[Hashable] = set()
        self.running_hooks: dict[Hashable, int] = {}
        """The thread of each."""
        self._operators: dict[str, Any] = {}

    def operator(self, name: str) -> Any:
        """The same object each time, since a hook may have set it up."""
        if name not in self._operators:
            with registering():
                self._operators.setdefault(name, self.opened.find(name))
        return self._operators[name]

    def for_hooks(self) -> contextlib.AbstractContextManager[None]:
        """All builds of an extension share this lock, since one handle goes from one to the next."""
        return exclusive(f"running the hooks of extension {self.request.name!r}")

    def awaits(self, hook: Hashable) -> bool:
        return hook not in self.finished_hooks and hook not in self.running_hooks

    def run_hook(self, identity: Hashable, hook: Callable[[Any], object], ops: object) -> None:
        try:
            self.running_hooks[identity] = threading.get_ident()
            hook(ops)
            self.finished_hooks.add(identity)
        finally:
            self.running_hooks.pop(identity, None)

    def __str__(self) -> str:
        return f"extension {self.request.name!r} of {self.request.root}"


_registry: dict[tuple[str, str], Loaded] = {}
"""By digest and framework."""


def load(
    request: Request, settings: Settings, force: bool = False, known: Known | None = None
) -> tuple[Loaded, Library]:
    """The library is the one found now. The process may have loaded an equal one from elsewhere."""
    if request.package and request.package.conflicts:
        from opkiln._resolve.conflicts import require_no_conflicts

        require_no_conflicts(request.name, request.package)
    resolved = resolve(request, settings, force, known)
    opened = [_open(each, settings) for each in walk([resolved], lambda each: each.dependencies)]
    return opened[-1], resolved.library


class _Setting:
    def __init__(self, library: Library, settings: Settings) -> None:
        self._cache_dir = settings.cache_dir
        self._key = digest.of_value(["opened", library.digest])

    def owner_of(self, claim: str) -> str | None:
        return next((str(other) for other in _registry.values() if claim in other.opened.claims), None)

    def recall(self) -> Any:
        notes = (store.read_note(self._key) for store in readable_stores(self._cache_dir))
        return next(filter(None, notes), None)

    def remember(self, value: object) -> None:
        for store in readable_stores(self._cache_dir):
            store.write_note(self._key, value)


def _open(resolved: Resolved, settings: Settings) -> Loaded:
    request, library, framework, _ = resolved
    key = (library.digest, framework.name)
    try:
        if request.library_dirs or request.ldflags or request.library or request.cmake:
            from opkiln._resolve.namesakes import require_own_libraries

            require_own_libraries(request, library, framework)
        if known := _registry.get(key) or (request.library and _built_here(resolved)):
            return known
        # Before the lock: another thread may hold this import's lock while it waits for ours.
        framework.prepare()
        with registering():
            if key not in _registry:
                _check(resolved)
                if library.record["companions"]:
                    from opkiln._resolve.companions import with_free_names

                    library = with_free_names(library, settings)
                with linker.keeping_float_modes():
                    opened = _open_with_cudas_libraries(framework, library, _Setting(library, settings))
                _registry.setdefault(key, Loaded(request, library, opened))
            return _registry[key]
    except (LoadError, OSError, ImportError) as error:
        raise LoadError(
            f"cannot load extension {request.name!r}: {_explain(error, library)}"
        ) from error.__cause__


def _open_with_cudas_libraries(framework: Framework, library: Library, setting: _Setting) -> Opened:
    """The dynamic linker searches neither NVIDIA's wheels nor a toolkit, so what it misses is loaded from there."""
    tried = set()
    while True:
        try:
            return framework.open(library, setting)
        except (OSError, ImportError) as error:
            name, is_missing, _ = str(error).partition(": cannot open shared object file")
            if not is_missing or name in tried or not (cuda := library.record["cuda"]):
                raise
            from opkiln._toolchain.toolkit import find_library

            if not (path := find_library(name, (cuda["toolkit"] or "13").partition(".")[0])):
                raise
            tried.add(name)
            linker.open_library(path)


def _built_here(resolved: Resolved) -> Loaded | None:
    """The extension whose own library a `library=` names. The store's files never change."""
    wanted = (resolved.library.path, resolved.request.framework, None)
    others = list(_registry.values())
    return next(
        (o for o in others if (o.library.path, o.request.framework, o.request.library) == wanted), None
    )


def _check(resolved: Resolved) -> None:
    request, library, framework, _ = resolved
    if reasons := objections(library.record, host_for(library.record, framework.facts)):
        raise LoadError(
            f"{'; '.join(reasons)}. Build it for this machine: check its flags and architectures."
        )
    for name in library.record["preloads"]:
        if not linker.is_loaded(name):
            raise LoadError(
                f"it needs {name} to be loaded before all else. Start Python with LD_PRELOAD={name}."
            )
    claims = set(framework.claims(library))
    for other in _registry.values():
        same_extension = (other.request.name, other.request.root) == (request.name, request.root)
        if same_extension and (shared := claims.intersection(other.opened.claims)):
            raise LoadError(
                f"it has changed, but its earlier build has registered {min(shared)} in this process, "
                f"and {framework.name} cannot take that back. Restart the process to use the new code."
            )
    if request.library and (
        linker.is_replaced(library.path)
        or any(
            other.request.library
            and other.library.path == library.path
            and other.library.digest != library.digest
            for other in _registry.values()
        )
    ):
        raise LoadError(f"{library.path} has changed since this process loaded it. Restart the process.")


def _explain(error: Exception, library: Library) -> str:
    if isinstance(error, LoadError):
        return str(error)
    from opkiln._audit import explain_load

    verdicts = explain_load(library.path, str(error))
    advice = verdicts or "\nCheck that every source and library that it needs is declared."
    return f"{str(error).removeprefix(library.path + ': ')}{advice}\n  library: {library.path}"


def _forget_other_threads() -> None:
    """A hook that another thread was running at a fork never finishes in the child, and so is run again."""
    for loaded in _registry.values():
        loaded.running_hooks = {
            hook: thread for hook, thread in loaded.running_hooks.items() if thread == threading.get_ident()
        }


os.register_at_fork(after_in_child=_forget_other_threads)
