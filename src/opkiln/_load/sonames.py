"""The dynamic linker knows a needed library by its name alone, so a rebuilt one must get another."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection

from opkiln import _platform
from opkiln._base.settings import Settings
from opkiln._cache import digest
from opkiln._cache.location import writable_store
from opkiln._cache.publish import add_artifact, work_folder
from opkiln._formats import Library


def with_unique_sonames(library: Library, settings: Settings) -> Library:
    """Returns `library`, or a copy whose bundled libraries are not named like any library in this process."""
    if not any(map(_platform.loader().is_loaded, library.record["companions"])):
        return library
    folder = os.path.dirname(library.path)
    names = {name: _other_name(name, library.digest) for name in library.record["companions"]}
    # The copy's run path starts at another folder. What the dynamic linker has loaded, it does not search for.
    for name in (library.record["file"], *names):
        _load_neighbours(os.path.join(folder, name), names)
    store = writable_store(settings.cache_dir)
    with work_folder(store) as work:
        copies = []
        for name in (library.record["file"], *names):
            copies.append(shutil.copy(os.path.join(folder, name), os.path.join(work, names.get(name, name))))
            with _platform.open_binary(copies[-1]) as copy:
                copy.rename(names)
        artifact = add_artifact(store, "libraries", library.record["name"], copies)
    return library._replace(path=store.path(artifact.name, library.record["file"]), pin=artifact.pin)


def _load_neighbours(path: str, bundled: Collection[str]) -> None:
    """Loads what a library finds by its run path, such as the libraries that auditwheel has put into its wheel."""
    with _platform.open_binary(path) as library:
        folders = [_platform.search().expand(entry, path) for entry in library.run_path()]
        needed = [name for name in library.needed() if name not in bundled]
    for name in (name for name in needed if not _platform.loader().is_loaded(name)):
        if found := next(filter(os.path.isfile, (f"{folder}/{name}" for folder in folders)), None):
            _platform.loader().open_library(found)


def _other_name(name: str, salt: str) -> str:
    """Returns another name of the same length, so that nothing in the file has to move."""
    stem, dot, rest = name.partition(".")
    letters = bytes.fromhex(digest.of_value([name, salt]))[: len(stem)]
    return "".join(chr(ord("a") + byte % 26) for byte in letters).ljust(len(stem), "_") + dot + rest
