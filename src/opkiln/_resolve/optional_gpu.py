"""Decides whether an extension with `cuda="optional"` gets its CUDA sources."""

from __future__ import annotations

from collections.abc import Callable

from opkiln import _gpu
from opkiln._base.errors import UnavailableError
from opkiln._base.log import detail, warn_once
from opkiln._base.settings import Settings
from opkiln._formats import Library
from opkiln._target import Target

Attempt = tuple[Target, Library | None]


def choose(attempt: Callable[[bool], Attempt], settings: Settings, may_fetch: bool) -> Attempt:
    """Returns the target with or without CUDA, and its library if one is at hand."""
    try:
        target, library = attempt(True)
    except UnavailableError as error:
        detail(f"leaving CUDA out: {error}", settings.verbose)
        return attempt(False)
    if library:
        return target, library
    if not target.can_compile():
        plain = _at_hand_without_cuda(attempt) if may_fetch and settings.remote else None
        if may_fetch and settings.remote and not plain:
            from opkiln._resolve.build_once import fetch

            if library := fetch(target):
                return target, library
        if _sees_a_gpu(target):
            reason = (
                target.commands["cuda"].obstacle or "No library has code for this GPU, and none can be built."
            )
            warn_once(
                f"{target.request.name} is loaded without its CUDA part. {reason[0].upper()}{reason[1:]}"
            )
        return plain or attempt(False)
    # With no GPU to use it on, the CUDA part is not worth a compile that a shipped library would spare.
    if target.request.package and target.sources and not _sees_a_gpu(target):
        plain = _at_hand_without_cuda(attempt)
        if plain and plain[1].origin == "prebuilt":
            return plain
    return target, None


def _sees_a_gpu(target: Target) -> bool:
    return bool(target.vendor and _gpu.vendor(target.vendor).visible_gpus())


def _at_hand_without_cuda(attempt: Callable[[bool], Attempt]) -> tuple[Target, Library] | None:
    try:
        target, library = attempt(False)
    except UnavailableError:
        return None
    return (target, library) if library else None
