"""The one registry of what is loaded in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opkiln import _gpu, _platform
from opkiln._base.errors import LoadError, UnavailableError
from opkiln._base.forks import registering
from opkiln._base.graph import walk
from opkiln._base.settings import Settings
from opkiln._cache import digest
from opkiln._cache.location import readable_stores
from opkiln._formats import Library
from opkiln._frameworks import Opened, Runtime
from opkiln._resolve import Known, Resolved, resolve
from opkiln._resolve.verdict import TO_LOAD, Need, judge
from opkiln._spec.request import Request


class Loaded:
    def __init__(self, request: Request, library: Library, opened: Opened) -> None:
        self.request, self.library, self.opened = request, library, opened

        self._operators: dict[str, Any] = {}

    def operator(self, name: str) -> Any:
        """Returns an operator: the same object each time, since a hook may have set it up."""
        if name not in self._operators:
            with registering():
                self._operators.setdefault(name, self.opened.find(name))
        return self._operators[name]

    def __str__(self) -> str:
        return f"extension {self.request.name!r} of {self.request.root}"


_registry: dict[tuple[str, str], Loaded] = {}
"""By digest and framework."""
_replaced: list[str] = []
"""The libraries whose registrations were taken back."""


def load(
    request: Request, settings: Settings, force: bool = False, known: Known | None = None
) -> tuple[Loaded, Library]:
    """Resolves and opens the request's library, after those that it depends on.

    The second result is the library found now. The process may have loaded an equal one from elsewhere.
    """
    if request.package and request.package.conflicts:
        from opkiln._resolve.conflicts import require_no_conflicts

        require_no_conflicts(request.name, request.package)
    if not force:
        _require_replaceable(request, settings, known)
    resolved = resolve(request, settings, force, known)
    opened = [_open(each, settings) for each in walk([resolved], lambda each: each.dependencies)]
    return opened[-1], resolved.library


class _LoadContext:
    """The `LoadContext` of `_frameworks`."""

    def __init__(
        self, library: Library, settings: Settings, request: Request, earlier: Loaded | None
    ) -> None:
        self._path, self._cache_dir = library.path, settings.cache_dir
        self.earlier = earlier.opened.registration if earlier else None
        self.is_same_declaration = earlier is not None and earlier.request.flattened() == request.flattened()
        self._key = digest.of_value(["opened", library.digest])

    def owner_of(self, claim: str) -> str | None:
        return next((str(other) for other in _registry.values() if claim in other.opened.claims), None)

    def recall(self) -> Any:
        notes = (store.read_note(self._key) for store in readable_stores(self._cache_dir))
        return next(filter(None, notes), None)

    def remember(self, value: object) -> None:
        for store in readable_stores(self._cache_dir):
            store.write_note(self._key, value)

    def abort_message(
        self, prepare: Callable[[Any], None] | None = None, state: object = None, must_load: bool = False
    ) -> str | None:
        from opkiln._load.trial import abort_message

        without = [*_replaced, *([self.earlier.path] if self.earlier else [])]
        return abort_message(self._path, prepare, state, without, must_load)


def _open(resolved: Resolved, settings: Settings) -> Loaded:
    request, library, framework, _ = resolved
    key = (library.digest, framework.name)
    try:
        if _platform.IS_LINUX and (
            request.library_dirs or request.ldflags or request.library or request.cmake
        ):
            from opkiln._load.name_clashes import require_own_libraries

            require_own_libraries(request, library, framework)
        if known := _registry.get(key) or (request.library and _built_here(resolved)):
            return known
        # Before the lock: another thread may hold this import's lock while it waits for ours.
        runtime = framework.runtime()
        with registering():
            if key not in _registry:
                _check(resolved)
                earlier = _earlier_build(resolved, runtime)
                if earlier and _platform.loader().is_loaded(library.path):
                    from opkiln._load.replacing import copy_of

                    library = copy_of(library)
                if library.record["companions"]:
                    from opkiln._load.sonames import with_unique_sonames

                    library = with_unique_sonames(library, settings)
                with _platform.loader().keeping_float_modes():
                    opened = _open_with_gpu_libraries(
                        runtime, library, _LoadContext(library, settings, request, earlier)
                    )
                if earlier and earlier.opened.registration:
                    _replaced.append(earlier.opened.registration.path)
                    del _registry[next(each for each, loaded in _registry.items() if loaded is earlier)]
                _registry.setdefault(key, Loaded(request, library, opened))
            return _registry[key]
    except (LoadError, OSError, ImportError) as error:
        raise LoadError(
            f"cannot load extension {request.name!r}: {_explain(error, library)}"
        ) from error.__cause__


def _open_with_gpu_libraries(runtime: Runtime, library: Library, context: _LoadContext) -> Opened:
    """Opens a library, loading what it misses from the GPU vendor's wheels or toolkit.

    The dynamic linker does not search there.
    """
    if not (built := library.record["cuda"]):
        return runtime.open_library(library, context)
    vendor, tried = _gpu.vendor_of(built), set()
    if shared := vendor.shared_runtime():
        _platform.loader().open_library(shared)
    while True:
        try:
            return runtime.open_library(library, context)
        except (OSError, ImportError) as error:
            name = _platform.link_map().missing_library(str(error))
            if not name or name in tried or not (path := vendor.runtime_library(name, built)):
                raise
            tried.add(name)
            _platform.loader().open_library(path)


def _built_here(resolved: Resolved) -> Loaded | None:
    """Returns the loaded extension whose own library a `library=` names, or None. The store's files never change."""
    wanted = (resolved.library.path, resolved.request.framework, None)
    others = list(_registry.values())
    return next(
        (o for o in others if (o.library.path, o.request.framework, o.request.library) == wanted), None
    )


def _builds_of(request: Request) -> list[Loaded]:
    """Returns the builds of the same extension that have registered something."""
    others = (other for other in list(_registry.values()) if other.opened.claims)
    return [o for o in others if (o.request.name, o.request.root) == (request.name, request.root)]


def _earlier_build(resolved: Resolved, runtime: Runtime) -> Loaded | None:
    """Returns the extension's build that has made the same claims. Raises LoadError if it cannot give them up."""
    claims = set(runtime.claims(resolved.library))
    for other in _builds_of(resolved.request):
        if shared := claims.intersection(other.opened.claims):
            from opkiln._load.replacing import refusal

            if reason := refusal(other.request, other.opened, min(shared), resolved.request):
                raise LoadError(reason)
            return other
    return None


def _require_replaceable(request: Request, settings: Settings, known: Known | None) -> None:
    """Spares the compile of an edit that could not be loaded."""
    for other in _builds_of(request):
        from opkiln._load.replacing import refusal_of_sources

        if reason := refusal_of_sources(other.request, other.opened, request):
            try:
                resolve(request, settings._replace(jit=False), known=known)
            except UnavailableError:
                raise LoadError(f"cannot load extension {request.name!r}: {reason}") from None


def _check(resolved: Resolved) -> None:
    """Raises LoadError if the library does not fit this machine, or what this process has loaded."""
    request, library, framework, _ = resolved
    if reasons := judge(library.record, TO_LOAD, framework.facts):
        is_for_elsewhere = judge(library.record, Need(), framework.facts)
        remedy = " Build it for this machine: check its flags and architectures." if is_for_elsewhere else ""
        raise LoadError(f"{'' if is_for_elsewhere else 'it '}{'; '.join(reasons)}.{remedy}")
    if request.library and (
        (_platform.IS_LINUX and _platform.link_map().is_replaced(library.path))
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
    if not _platform.IS_LINUX:
        return f"{error}\nCheck that each library that it needs is installed.\n  library: {library.path}"
    from opkiln._audit import explain_load

    verdicts = explain_load(library.path, str(error))
    advice = verdicts or "\nCheck that every source and library that it needs is declared."
    return f"{str(error).removeprefix(library.path + ': ')}{advice}\n  library: {library.path}"
