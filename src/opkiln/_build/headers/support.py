"""The support object: the large functions of a header-only library, compiled once instead of in each source."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opkiln._build.headers import bodies
from opkiln._build.scan import WORD
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, add_to_tally
from opkiln._cache.store import Store
from opkiln._errors import BuildError, is_repeatable
from opkiln._frameworks.recipe import SupportRecipe
from opkiln._host.elf import ElfFile
from opkiln._toolchain import flags

_SOURCE = "opkiln_support.cpp"
_decided: WeakKeyDictionary[Workshop, Support | None] = WeakKeyDictionary()


class Support(NamedTuple):
    """A copy of the library's headers without those functions, and the source that defines them."""

    recipe: SupportRecipe
    store: Store
    original: str
    name: str
    files: Mapping[str, bytes]

    @property
    def folder(self) -> str:
        return self.store.path("trees", self.name)

    @property
    def source(self) -> str:
        return f"{self.folder}/{_SOURCE}"

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Writes what is missing or damaged, once pruning can no longer take it away."""

        def pin() -> Pin:
            self._write(WORK_PIN, b"")
            return Pin(f"{self.folder}/{WORK_PIN}")

        with self.store.retrying(pin):
            for name, data in self.files.items():
                self._write(name, data)
            with contextlib.suppress(OSError):  # another user's
                os.utime(self.folder)
            yield

    def _write(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            if Path(self.folder, name).read_bytes() == data:
                return
        *folders, file = f"trees/{self.name}/{name}".split("/")
        self.store.write_file("/".join(folders), file, data)
        add_to_tally(self.store, len(data))

    def flags(self, given: Sequence[str]) -> list[str]:
        """Without the warnings and macros that cannot matter to it, so that more builds share one object."""
        if any(
            flag.startswith("-X") for flag in given
        ):  # it hands the next flag on, so the two belong together
            return list(given)
        in_values = WORD.findall(" ".join(text.partition("=")[2] for text in flags.values_of(given, ["-D"])))

        def matters(option: str, value: str) -> bool:
            if not option:
                return not re.fullmatch(r"-W[^,]*", value)
            name = value.partition("=")[0]
            return name in in_values or bool(re.match(self.recipe.configured_by, name))

        return [
            option + value for option, value in flags.split_options(given, ["-D"]) if matters(option, value)
        ]

    def is_needed_by(self, object_file: str) -> bool:
        """For an object that was compiled with these headers."""
        mangled, data = f"{len(self.recipe.library)}{self.recipe.library}", Path(object_file).read_bytes()
        if b".gnu.lto_" in data or not data.startswith(
            b"\x7fELF"
        ):  # with -flto it has no table of symbols yet
            return mangled.encode() in data
        with ElfFile(object_file) as unit:
            return any(not symbol.defined and mangled in symbol.name for symbol in unit.static_symbols())


def support_for(shop: Workshop) -> Support | None:
    """The same throughout a build, whatever other processes note meanwhile."""
    if shop not in _decided:
        _decided[shop] = _offered_to(shop)
    return _decided[shop]


def _offered_to(shop: Workshop) -> Support | None:
    job = shop.job
    headers = job.framework.header_recipe() if job.settings.fast_headers and "c++" in shop.flags else None
    if not headers or not (recipe := headers.support) or job.request.executable:
        return None
    levels = [flag for flag in (*shop.compilers["c++"].words, *shop.flags["c++"]) if flag.startswith("-O")]
    if levels[-1:] in ([], ["-O0"]):  # then they cost less than reading the library again would
        return None
    folders = (f"{folder}/{recipe.library}" for folder in job.framework.include_dirs())
    original = next(filter(os.path.isdir, folders), None)
    if not original or shop.scanner.find("", f"<{recipe.library}/{recipe.entry}>"):
        return None
    if shop.store.read_note(_failure_key(shop)):
        return None
    name, files = _rewritten(original, recipe, job.framework.identity)
    return Support(recipe, shop.store, original, name, files)


def give_up_after(shop: Workshop, error: BuildError) -> bool:
    """True if the support object caused `error`. Builds with this compiler and these flags then go without."""
    if not (support := support_for(shop)):
        return False
    library = support.recipe.library
    names = "|".join(name for _, listed in support.recipe.functions for name in listed)
    missing = rf"undefined [\w ]+:? [`']?((vtable|typeinfo) for {library}::|{library}::(\w+::)*({names})\b)"
    uncompilable = is_repeatable(error) and f"compiling {support.source}" in str(error)
    if not uncompilable and not re.search(missing, str(error)):
        return False
    shop.store.write_note(_failure_key(shop), True)
    _decided[shop] = None
    return True


def _failure_key(shop: Workshop) -> str:
    return digest.of_value(
        ["support failed", shop.compiler_identity("c++"), shop.flags["c++"], shop.job.environment]
    )


@functools.cache
def _rewritten(original: str, recipe: SupportRecipe, identity: object) -> tuple[str, dict[str, bytes]]:
    # All are copied, since they find each other by their folder and are guarded by `#pragma once`.
    functions = dict(recipe.functions)
    texts = {_SOURCE: f"#define {bodies.DEFINING}\n#include <{recipe.library}/{recipe.entry}>\n"}
    for path in sorted(Path(original).rglob("*.h")):
        name = str(path.relative_to(original))
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
        texts[f"{recipe.library}/{name}"] = bodies.set_apart(text, str(path), functions.get(name, ()))
    files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    return digest.of_value(texts), files
