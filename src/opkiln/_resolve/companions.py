"""The dynamic linker knows a needed library by its name alone, so a rebuilt one must get another."""

from __future__ import annotations

import os
import shutil

from opkiln._cache import digest
from opkiln._cache.location import writable_store
from opkiln._cache.publish import add_artifact, work_folder
from opkiln._host import linker
from opkiln._settings import Settings
from opkiln._variants import Library


def with_free_names(library: Library, settings: Settings) -> Library:
    """`library`, or a copy whose companions are not named like any library in this process."""
    if not any(map(linker.is_loaded, library.record["companions"])):
        return library
    folder = os.path.dirname(library.path)
    names = {name: _other_name(name, library.digest) for name in library.record["companions"]}
    store = writable_store(settings.cache_dir)
    with work_folder(store) as work:
        copies = []
        for name in (library.record["file"], *names):
            copies.append(shutil.copy(os.path.join(folder, name), os.path.join(work, names.get(name, name))))
            with open(copies[-1], "r+b") as file:
                data = file.read()
                # The table of dynamic strings comes first in the file.
                for old, new in names.items():
                    data = data.replace(os.fsencode(old + "\0"), os.fsencode(new + "\0"), 1)
                file.seek(0)
                file.write(data)
        artifact = add_artifact(store, "libraries", library.record["name"], copies)
    return library._replace(path=store.path(artifact.name, library.record["file"]), pin=artifact.pin)


def _other_name(name: str, salt: str) -> str:
    """Of the same length, so that nothing in the file has to move."""
    stem, dot, rest = name.partition(".")
    letters = bytes.fromhex(digest.of_value([name, salt]))[: len(stem)]
    return "".join(chr(ord("a") + byte % 26) for byte in letters).ljust(len(stem), "_") + dot + rest
