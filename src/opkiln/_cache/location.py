"""Where the cache is, whether it can be trusted, and where to build if it cannot be written."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from opkiln._base.errors import UnavailableError
from opkiln._base.log import warn_once
from opkiln._cache.store import Store
from opkiln._formats import CACHE_LAYOUT
from opkiln._platform import IS_LINUX, require_linux


def readable_stores(chosen: str | None) -> Iterator[Store]:
    """Yields the stores to look in, in order, and creates nothing."""
    if not IS_LINUX:
        return
    if chosen and _is_trusted(chosen) and not _is_noexec(chosen):
        yield Store(chosen)
    if not chosen or _obstacle(chosen):
        yield from (Store(folder) for folder in _spare_folders() if _is_private(folder))


def writable_store(chosen: str | None) -> Store:
    require_linux("the cache")
    obstacle = (_obstacle(chosen) or _create(chosen)) if chosen else "there is no home folder"
    if chosen and not obstacle:
        _is_trusted(chosen)
        return Store(chosen)
    for folder in _spare_folders():
        if not _obstacle(folder) and not _create(folder) and _is_private(folder):
            warn_once(f"{obstacle}, so builds go to {folder}. Set OPKILN_CACHE_DIR to choose another folder.")
            return Store(folder)
    raise UnavailableError(
        f"there is nowhere to build: {obstacle}, and no temporary folder is both writable and executable. "
        "Set OPKILN_CACHE_DIR to a folder that is."
    )


def _spare_folders() -> list[str]:
    parents = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"]
    return [f"{parent}/opkiln-{os.geteuid()}" for parent in dict.fromkeys(parents) if os.path.isabs(parent)]


def _obstacle(folder: str) -> str | None:
    existing = os.path.join(folder, CACHE_LAYOUT)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if _is_noexec(existing):
        return f"the cache {folder} is on a file system mounted noexec"
    if not os.access(existing, os.W_OK | os.X_OK) or not os.path.isdir(existing):
        return f"the cache {folder} is not writable"
    return None


def _create(folder: str) -> str | None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        return f"the cache {folder} cannot be created ({error.strerror})"
    return None


def _is_noexec(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def _is_private(folder: str) -> bool:
    try:
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def _is_trusted(folder: str) -> bool:
    """Returns whether the folder exists, and raises if strangers could have put code in it."""
    try:
        found = os.stat(folder)
    except OSError:
        return False
    layout = os.path.join(folder, CACHE_LAYOUT)
    for path in (folder, layout) if os.path.isdir(layout) else (folder,):
        if os.stat(path).st_mode & stat.S_IWOTH and not os.statvfs(path).f_flag & os.ST_RDONLY:
            raise UnavailableError(
                f"any user may write to the cache {path}, and code from it would be run. "
                f"Run `chmod -R o-w {path}`, or set OPKILN_CACHE_DIR to a folder of your own, "
                "such as a new one inside it."
            )
    strangers = found.st_uid not in (0, os.geteuid())
    shared = found.st_mode & stat.S_ISGID and found.st_gid in (os.getegid(), *os.getgroups())
    if strangers and not shared and os.stat(os.path.dirname(folder)).st_mode & stat.S_IWOTH:
        raise UnavailableError(
            f"the cache {folder} belongs to user {found.st_uid}, in a place where anyone could have made it. "
            "Set OPKILN_CACHE_DIR to a folder of your own, or share this one with your group (mode 2770)."
        )
    return True
