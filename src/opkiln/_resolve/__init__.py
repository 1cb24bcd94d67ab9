"""Finds a request's library, in four steps: prebuilt, the cache, the remote cache, a build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln._base.graph import walk
from opkiln._base.log import detail
from opkiln._base.namedtuple import NamedTuple
from opkiln._base.settings import Settings
from opkiln._cache.store import Store
from opkiln._formats import Built, Library
from opkiln._frameworks import Framework
from opkiln._resolve.lookup import cached
from opkiln._spec.request import Request
from opkiln._target import Dependency, Target

if TYPE_CHECKING:
    from opkiln._cache.locks import BuildLock


class Resolved(NamedTuple):
    request: Request
    library: Library
    framework: Framework
    dependencies: Sequence[Resolved] = ()


Known = dict[int, Resolved]
"""What one load has resolved so far, by the identity of each request."""


def resolve(
    request: Request, settings: Settings, force: bool = False, known: Known | None = None
) -> Resolved:
    """Resolves all that the request depends on, and then the request itself."""
    known = {} if known is None else known
    for each in request.with_dependencies():
        if id(each) not in known:
            dependencies = [known[id(other)] for other in each.depends]
            known[id(each)] = _resolve_one(each, settings, dependencies, force and each is request)
    # What a wheel or setuptools will ship is not for this run.
    is_built_here = not (known[id(request)].request.library or request.audience.wheel)
    if settings.record and is_built_here and request.style.links_framework:
        from opkiln._resolve.recording import note

        note(
            settings.record, [(each, known[id(each)].library.record) for each in request.with_dependencies()]
        )
    return known[id(request)]


def _resolve_one(
    request: Request, settings: Settings, dependencies: Sequence[Resolved], force: bool
) -> Resolved:
    if request.library:
        from opkiln._resolve.external import examine

        return Resolved(request, *examine(request))
    target, library = locate(request, settings, dependencies)
    if (request.framework, target.vendor) == ("torch", "rocm"):
        from opkiln._resolve.external import built_by_torch

        return _resolve_one(built_by_torch(target), settings, dependencies, force)
    if library and not force:
        detail(f"{request.name}: using {library.path}", settings.verbose)
    else:
        from opkiln._resolve.build_once import build_once

        library = build_once(target, force, _fetch_or_build)
    return Resolved(request, library, target.framework, dependencies)


def _at_hand(target: Target, use: bool) -> Library | None:
    is_for_testing = target.emulates or (target.has_debug_information and target.can_compile())
    if target.request.package and not is_for_testing:
        from opkiln._resolve.prebuilt import shipped

        if library := shipped(target):  # 1. prebuilt in the package
            return library
    return cached(target, use)  # 2. the cache


def _fetch_or_build(target: Target, store: Store, force: bool, lock: BuildLock) -> Built:
    """Fetches the library from the remote cache, or builds it. One process per machine runs this; the others wait."""
    from opkiln._resolve.building import build, require_compiling

    if not target.settings.remote:
        return build(target, store, force, lock)
    from opkiln._resolve.remote import Remote

    remote = Remote(target, store)
    with remote.fetch_or_take_turn(force, may_wait=not lock.is_nested) as library:
        if library:  # 3. the remote cache
            return Built(library, current=True)
        require_compiling(target, remote.reasons)
        built = build(target, store, force, lock)  # 4. a build
        if built.current:
            remote.push(built.library)
        return built


def locate(
    request: Request, settings: Settings, dependencies: Sequence[Resolved], use: bool = True
) -> tuple[Target, Library | None]:
    """Returns the target, and its library if one is at hand. With `use=False` it neither writes nor fetches."""

    def attempt(with_gpu: bool | None) -> tuple[Target, Library | None]:
        target = Target(request, settings, all_of(dependencies), with_gpu)
        return target, _at_hand(target, use)

    if request.cuda != "optional":
        return attempt(None)
    from opkiln._resolve.optional_gpu import choose

    return choose(attempt, settings, may_fetch=use)


def all_of(dependencies: Sequence[Resolved]) -> list[Dependency]:
    """Returns these dependencies and the indirect ones, each once."""
    every = walk(dependencies, lambda resolved: resolved.dependencies, needed_first=False)
    found = (Dependency(resolved.request, resolved.library) for resolved in every)
    return list({dependency.library.digest: dependency for dependency in found}.values())
