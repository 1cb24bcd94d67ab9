"""Lists, prunes and verifies the store. Only names that opkiln gives are ever touched."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opkiln._cache import digest
from opkiln._cache.pins import unless_pinned
from opkiln._cache.publish import CONTENTS, TALLY, WORK_PIN
from opkiln._cache.store import ARTIFACT_KINDS, Store
from opkiln._formats import PCH_SPECS

_FILE_KINDS = ("manifests", "notes", PCH_SPECS, "logs")
_TREE_KINDS = ("trees",)
_OUR_NAME = re.compile(rf"[0-9a-f]{{{digest.LENGTH}}}(\.log)?")
# Pruning a little further than needed spares the next build another walk.
_FILL_AFTER_PRUNING = 0.9
_UNPINNED_GRACE_SECONDS = 10
_NO_LOCKS_GRACE_SECONDS = 24 * 3600


class Entry(NamedTuple):
    kind: str
    path: str
    label: str
    size: int
    used: float
    files: dict[str, str]


def entries(
    store: Store, kinds: Sequence[str] = (*ARTIFACT_KINDS, *_FILE_KINDS, *_TREE_KINDS)
) -> Iterator[Entry]:
    for kind in kinds:
        for path in _ours(store, kind):
            with contextlib.suppress(OSError):  # another process prunes too
                yield _entry(kind, path)


def keep_within(store: Store, limit: int, since: float) -> None:
    """Sweeps and prunes the store after a build. What was used since `since` stays, even above the limit."""
    sweep(store)
    with contextlib.suppress(OSError, ValueError), open(store.path(TALLY), "rb") as tally:
        if sum(map(int, tally)) <= limit:
            return
    prune(store, limit, since)


def prune(store: Store, limit: int, since: float = float("inf")) -> list[Entry]:
    """Removes the least recently used entries, and returns them. Those in use stay."""
    found = sorted(entries(store), key=lambda entry: entry.used)
    total = sum(entry.size for entry in found)
    goal = limit * _FILL_AFTER_PRUNING if total > limit else limit
    removed = []
    for entry in found:
        if (total > goal or not limit) and entry.used < since and _remove_unless_in_use(store, entry):
            total -= entry.size
            removed.append(entry)
    with contextlib.suppress(OSError):
        store.write_file("", TALLY, b"%d\n" % total)
    return removed


def sweep(store: Store) -> None:
    """Removes what killed builds left behind."""
    for path in (*_ours(store, "tmp"), *_ours(store, "locks")):
        with contextlib.suppress(OSError):
            is_folder = os.path.isdir(path)
            age = time.time() - os.stat(path).st_mtime
            if age <= _UNPINNED_GRACE_SECONDS:
                continue
            with unless_pinned([os.path.join(path, WORK_PIN) if is_folder else path]) as is_free:
                # A lock on a network file system may not reach the host that holds it.
                is_certain = is_free and (not is_folder or _was_made_here(path))
                if is_certain or (is_free is not False and age > _NO_LOCKS_GRACE_SECONDS):
                    shutil.rmtree(path) if is_folder else os.unlink(path)


def damaged(store: Store) -> Iterator[Entry]:
    for entry in entries(store):
        # One that a pruner has taken away meanwhile, and a build put back, is no damage.
        if not _is_whole(store, entry) and os.path.exists(entry.path) and not _is_whole(store, entry):
            yield entry


def remove(store: Store, entry: Entry) -> bool:
    try:
        if entry.kind in _FILE_KINDS:
            os.unlink(entry.path)
        elif entry.kind in _TREE_KINDS or {*os.listdir(entry.path)} <= {*entry.files, CONTENTS}:
            # It goes in one step, so that no one finds half of it.
            aside = os.path.join(store.make_folder("tmp"), os.urandom(digest.LENGTH // 2).hex())
            os.rename(entry.path, aside)
            shutil.rmtree(aside, ignore_errors=True)
        else:  # it holds a stranger's file
            for name in (*entry.files, CONTENTS):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(entry.path, name))
    except OSError:
        return False
    return True


def _ours(store: Store, kind: str) -> list[str]:
    try:
        with os.scandir(store.path(kind)) as found:
            return [item.path for item in found if _OUR_NAME.fullmatch(item.name) and not item.is_symlink()]
    except OSError:
        return []


def size_of_tree(top: str) -> int:
    files = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
    return sum(os.lstat(file).st_size for file in files)


def _entry(kind: str, path: str) -> Entry:
    found = os.stat(path)
    if kind in _FILE_KINDS:
        return Entry(kind, path, "", found.st_size, found.st_mtime, {})
    if kind in _TREE_KINDS:
        return Entry(kind, path, "", size_of_tree(path), found.st_mtime, {})
    present = os.listdir(path)
    try:
        with open(os.path.join(path, CONTENTS), "rb") as file:
            contents = json.load(file)
        label = str(contents["label"])
        digests = {os.path.basename(name): content for name, content in contents["files"].items()}
    except FileNotFoundError:
        if present:
            raise
        label, digests = "", {}
    except (ValueError, KeyError, TypeError, AttributeError):
        label, digests = "", dict.fromkeys(present, "")
    size = sum(os.stat(os.path.join(path, name)).st_size for name in present if name in (*digests, CONTENTS))
    return Entry(kind, path, label, size, found.st_mtime, digests)


def _remove_unless_in_use(store: Store, entry: Entry) -> bool:
    names = [WORK_PIN] if entry.kind in _TREE_KINDS else entry.files
    with unless_pinned(os.path.join(entry.path, name) for name in names) as is_free:
        return is_free is not False and remove(store, entry)


def _was_made_here(folder: str) -> bool:
    with open(os.path.join(folder, WORK_PIN), encoding="utf-8", errors="replace") as marker:
        return marker.read() == os.uname().nodename


def _is_whole(store: Store, entry: Entry) -> bool:
    name = os.path.basename(entry.path)
    try:
        if entry.kind in ARTIFACT_KINDS:
            actual = {file: digest.of_file(os.path.join(entry.path, file))[0] for file in entry.files}
            return digest.of_value(actual) == name
        if entry.kind in ("manifests", "notes", PCH_SPECS):
            return store.read_note(name, entry.kind) is not None
    except OSError:
        return False
    return True
