"""The support object: the large functions of a header-only library, compiled once instead of in each source."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _platform
from opkiln._base.errors import BuildError, is_repeatable
from opkiln._builder.context import BuildContext
from opkiln._builder.scan import WORD
from opkiln._cache import digest
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, add_to_tally
from opkiln._cache.store import Store
from opkiln._fast_headers import bodies
from opkiln._frameworks.recipe import SupportRecipe
from opkiln._platform.binary import BinaryError
from opkiln._toolchain import flags

_SOURCE = "opkiln_support.cpp"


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
        """Keeps the headers from being pruned during the block, and then writes what is missing or damaged."""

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
        """Drops the warnings and macros that cannot matter to the support object, so that more builds share it."""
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
        """Tells whether an object that was compiled with these headers needs the support object."""
        mangled, data = f"{len(self.recipe.library)}{self.recipe.library}", Path(object_file).read_bytes()
        with contextlib.suppress(BinaryError), _platform.open_binary(object_file) as unit:
            if b".gnu.lto_" not in data:
                return any(not symbol.defined and mangled in symbol.name for symbol in unit.static_symbols())
        return mangled.encode() in data  # with -flto it has no table of symbols yet


def support_for(context: BuildContext, recipe: SupportRecipe | None) -> Support | None:
    """Returns the support object that this build's sources may use."""
    target = context.target
    if not recipe or "c++" not in context.flags or target.request.style.executable:
        return None
    levels = [
        flag for flag in (*context.compilers["c++"].argv, *context.flags["c++"]) if flag.startswith("-O")
    ]
    if levels[-1:] in ([], ["-O0"]):  # then they cost less than reading the library again would
        return None
    folders = (f"{folder}/{recipe.library}" for folder in target.framework.include_dirs())
    original = next(filter(os.path.isdir, folders), None)
    if not original or context.scanner.find("", f"<{recipe.library}/{recipe.entry}>"):
        return None
    if not _is_tested(original, recipe) or context.store.read_note(_failure_key(context)):
        return None
    name, files = _rewritten(original, recipe, target.framework.identity)
    return Support(recipe, context.store, original, name, files)


def give_up_after(context: BuildContext, support: Support, error: BuildError) -> bool:
    """Returns True if `support` caused `error`. Builds with this compiler and these flags then go without."""
    library = support.recipe.library
    names = "|".join(name for _, listed in support.recipe.functions for name in listed)
    missing = rf"undefined [\w ]+:? [`']?((vtable|typeinfo) for {library}::|{library}::(\w+::)*({names})\b)"
    uncompilable = is_repeatable(error) and f"compiling {support.source}" in str(error)
    if not uncompilable and not re.search(missing, str(error)):
        return False
    context.store.write_note(_failure_key(context), True)

    return True


def _is_tested(original: str, recipe: SupportRecipe) -> bool:
    header, pattern = recipe.tested_versions
    path = Path(original, header)
    return path.is_file() and bool(re.search(pattern, path.read_text(errors="replace")))


def _failure_key(context: BuildContext) -> str:
    return digest.of_value(
        ["support failed", context.compiler_identity("c++"), context.flags["c++"], context.target.environment]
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
