"""Chooses the cheapest headers that give one source the same meaning, and backs off if they do not."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from collections.abc import Iterator, Sequence

from opkiln._build import diagnostics
from opkiln._build.headers import orders, tuning
from opkiln._build.headers.ordering import order_for
from opkiln._build.headers.prefix import Prefix
from opkiln._build.headers.support import Support, support_for
from opkiln._build.headers.survey import Survey, take_survey
from opkiln._build.runner import Outcome
from opkiln._build.scan import WORD, header_name
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._cache.anchors import is_within_any
from opkiln._cache.pins import Pin
from opkiln._frameworks.recipe import HeaderRecipe, Overlay
from opkiln._spec.request import ASSEMBLY
from opkiln._toolchain import flags

_NO_RECIPE = HeaderRecipe((), {}, (), "", "")
_BLAMES_PRECOMPILED = re.compile(
    r"\[-W(error=)?invalid-pch\]|PCH|precompiled (header|file)|AST file|prefix\.h(\.gch)?'?: "
    r"|internal compiler error|frontend command failed|specialization of .* after instantiation"
)
_NEVER_DEFINED = re.compile(r"used but never defined|-Wundefined-(inline|internal)")


class HeaderChoice:
    def __init__(self, shop: Workshop, source: str, language: str, folder: str) -> None:
        self._shop, self._source, self._language = shop, source, language
        self._compiler = shop.compilers[language]
        self._own_flags = shop.flags[language]
        self._extras_folder = os.path.join(folder, "extras")
        wanted = shop.job.settings.fast_headers and language != "c" and not source.endswith((*ASSEMBLY,))
        self._offered = support_for(shop) if language == "c++" else None
        self._defines_support = self._offered is not None and source == self._offered.source
        self.support: Support | None = self._offered if self._defines_support else None
        """Whose headers are searched first."""
        wanted = wanted and not self._defines_support
        self._recipe = (wanted and shop.job.framework.header_recipe()) or _NO_RECIPE
        self._files: list[str] = []
        self._overlays: list[Overlay] = []
        self._extras: dict[str, list[str]] = {}
        self.orders: list[orders.Order] = []
        """The precompiled headers that would serve this source, the best first."""
        self._precompiled: orders.Precompiled | None = None
        self._stock = False
        # One changes the order of an object's functions, and a wheel's bytes must not depend on the cache.
        self._no_precompiled = shop.job.request.for_wheel
        self._blamed: list[str] = []
        """Why it got the stock headers: names in the source or, failing those, a digest of all its names."""
        if self._recipe.overlays:
            self._files = shop.scanner.closure([source, *shop.job.public_headers])
            culprits = shop.store.read_note(self._note_key("needs stock headers"))
            self._stock = (
                culprits is not None
                and not shop.force
                and set(culprits) <= {*self._words(), self._digest_of_names()}
            )
            self._choose()

    @property
    def is_precompiled(self) -> bool:
        return self._precompiled is not None

    def accepts(self, order: orders.Order, facts: orders.Facts) -> bool:
        return facts.fit(order, self._prefix(), self._own_folders(order))

    def expects_support(self) -> bool:
        """Whether its object is likely to need the support object."""
        return bool(self.support and re.search(self.support.recipe.used_by, "\n".join(self._names()), re.M))

    def flags(self) -> list[str]:
        folders = [*([self._extras_folder] if self._extras else []), *self.lean_folders()]
        precompiled = self._precompiled.flags(self._compiler.family) if self._precompiled else []
        return [*flags.as_system(folders), *precompiled]

    def is_lean(self) -> bool:
        """Then the compiler has memory to spare, compared with a stock build."""
        return self._defines_support or (
            bool(self._overlays) and self._overlays == list(self._recipe.overlays)
        )

    def tuning(self) -> Sequence[str]:
        return tuning.GCC_FLAGS if self.is_lean() and self._compiler.family == "gcc" else ()

    def shown_folders(self) -> dict[str, str]:
        folders = [self._extras_folder, *self.lean_folders()]
        folders += [self._precompiled.folder] if self._precompiled else []
        return dict.fromkeys(folders, "opkiln") if self._recipe.overlays or self.support else {}

    def precompiled_headers(self) -> list[str]:
        """Read through the precompiled header, and so missing from the dependency file."""
        return self._precompiled.headers if self._precompiled else []

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.support:
                stack.enter_context(self.support.pinned())
            if self._precompiled:
                with contextlib.suppress(FileNotFoundError):  # the compile fails, and is tried without it
                    stack.enter_context(Pin(self._precompiled.binary))
            yield

    def reconsider(self, outcome: Outcome, headers: Sequence[str]) -> str | None:
        """Returns why the compile must be done again, with the choice as it now stands; None if it need not."""
        if not self._recipe.overlays or outcome.starved or outcome.lacked_processes or outcome.status < 0:
            return None
        before, known = self._summary(), set(self._files)
        if self._precompiled and outcome.status and _BLAMES_PRECOMPILED.search(outcome.output):
            self._no_precompiled = True
        # A path of the source's own may lead to the original of a header that has been read as a copy.
        if self.support and outcome.status and _is_redefined_in(self.support.original, outcome.output):
            self._offered = None
        # Forced includes, and includes of macros, show only now.
        self._files = list(dict.fromkeys([*self._files, *filter(self._shop.is_own, headers)]))
        self._choose(keep_precompiled=True)
        if self._summary() == before and self._overlays and (culprits := self._culprits(outcome)) is not None:
            self._stock = True
            self._blamed = sorted(self._words() & {*culprits}) or [self._digest_of_names()]
            self._choose()
            return f"it needs the framework's full headers{f' for {min(culprits)}' if culprits else ''}"
        if self._summary() == before:
            return None
        if outcome.status:
            return "the precompiled header or the support object does not suit it"
        late = [path for path in self._files if path not in known and self._uses_the_framework(path)]
        return (
            f"{late[0] if late else 'a header'}, which only the compiler found, needs more of the framework"
        )

    def remember(self) -> None:
        """Called once the source has compiled."""
        if self._blamed:
            self._shop.store.write_note(self._note_key("needs stock headers"), self._blamed)
        self._order_precompiled_header()

    def _order_precompiled_header(self) -> None:
        """One pays when a source is compiled a second time, since a third is then likely."""
        if not self.orders:
            return
        store, order = self._shop.store, self.orders[0]
        if self._precompiled and set(order.extras) <= set(self._precompiled.extras):
            return
        store.write_note(order.name(), order, "orders")
        compiled_before = digest.of_value([self._note_key("compiled"), order.key(), self._shop.root])
        fits = self._shop.job.settings.cache_size >= orders.ROOM_NEEDED
        if store.read_note(compiled_before) and fits and not store.read_note(order.name()):
            self._shop.due_orders.add(order.name())
        store.write_note(compiled_before, True)

    def _choose(self, keep_precompiled: bool = False) -> None:
        names = "\n".join(self._names())
        self._overlays = [
            overlay
            for overlay in (() if self._stock else self._recipe.overlays)
            if not re.search(overlay.unless, names, re.M)
        ]
        self._extras = {}
        for overlay in self._overlays:
            for pattern, extras in overlay.extras.items():
                for door in overlay.doors if re.search(pattern, names, re.M) else ():
                    self._extras[door] = list(dict.fromkeys([*self._extras.get(door, ()), *extras]))
        for door, listed in self._extras.items():
            path = os.path.join(self._extras_folder, door)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.writelines([f"#include_next <{door}>\n", *(f"#include <{name}>\n" for name in listed)])

        prefix = self._prefix()
        self.support = self._offered if self._may_use_support(prefix) else None
        previous, self.orders = self.orders, []
        if self._language == "c++" and not self._no_precompiled:
            # One for a single door leaves the others to be read, but more sources can share it.
            for doors in (prefix.doors, *([door] for door in prefix.doors if len(prefix.doors) > 1)):
                if order := order_for(self._shop, doors, self.lean_folders(), self._extras):
                    self.orders.append(order)
        if not (keep_precompiled and self.orders == previous):
            found = (
                orders.find(self._shop.store, order, prefix, self._own_folders(order))
                for order in self.orders
            )
            self._precompiled = next(filter(None, found), None)

    def _may_use_support(self, prefix: Prefix) -> bool:
        """The library must mean in this source what it does in the support object, which has only the flags."""
        if not self._offered or self._stock or flags.values_of(self._own_flags, flags.FORCED_INCLUDE_OPTIONS):
            return False
        recipe = self._offered.recipe
        configured = any(re.match(recipe.configured_by, name) for name in prefix.defined)
        return recipe.door in prefix.doors and not configured

    def _prefix(self) -> Prefix:
        return Prefix(self._shop.scanner, self._source, self._recipe.doors)

    def _own_folders(self, order: orders.Order) -> list[str]:
        return [folder for folder in self._compiler.include_dirs if folder not in order.search]

    def _culprits(self, outcome: Outcome) -> list[str] | None:
        """The names for which the lean headers may have failed this source; None if they did not."""
        if outcome.status:
            error = diagnostics.first_error(outcome.output, self._shop.is_own)
            if error is None:
                return None
            path = os.path.join(self._shop.root, error.file)
            linecache.checkcache(path)
            qualified = " ".join(name for name in self._names() if not name.isidentifier())
            namespaces = {*self._recipe.namespaces, *WORD.findall(qualified)}
            found = self._survey()
            return (
                found.culprits(error.message, linecache.getline(path, error.line), namespaces)
                if found
                else []
            )
        undefined = [line for line in outcome.output.splitlines() if _NEVER_DEFINED.search(line)]
        if any(is_within_any(line, self._shop.fixed) for line in undefined):
            return []
        # An #if on a missing macro takes the other branch without a word.
        tested = {name for name in self._tested_macros() if re.match(self._recipe.doubtful_macros, name)}
        if tested and (found := self._survey()):
            tested &= set(found.macros)
        return sorted(tested) or None

    def _tested_macros(self) -> set[str]:
        """Returns the names in its conditions, and in the macros that those expand."""
        files = list(map(self._shop.scanner.file, self._files))
        defines = map(WORD.findall, flags.values_of(self._own_flags, ["-D"]))
        texts: dict[str, list[str]] = {}
        for name, used in (
            *((words[0], words[1:]) for words in defines if words),
            *(pair for file in files for pair in file.macro_texts),
        ):
            texts.setdefault(name, []).extend(used)
        tested = {name for file in files for name in file.tested_macros}
        pending = list(tested)
        for name in pending:
            pending += set(texts.get(name, ())) - tested
            tested.update(texts.get(name, ()))
        return tested

    def _survey(self) -> Survey | None:
        included = {header_name(text) for path in self._files for text in self._shop.scanner.includes(path)}
        doors = [door for door in self._recipe.doors if door in included] or list(self._recipe.doors)
        lean = [list(map(os.path.basename, self._overlay_folders())), self._extras]
        return take_survey(self._shop, doors, [self._extras_folder, *self._overlay_folders()], lean)

    def _summary(self) -> object:
        return self._overlays, self._extras, self._precompiled, self.lean_folders()

    def _overlay_folders(self) -> list[str]:
        return list(dict.fromkeys(overlay.folder for overlay in self._overlays))

    def lean_folders(self) -> list[str]:
        return [*self._overlay_folders(), *([self.support.folder] if self.support else [])]

    def _uses_the_framework(self, path: str) -> bool:
        """A header that never names it, such as CUDA's or CUTLASS's, has its own meaning for any name."""
        words = self._recipe.named_by
        return path == self._source or not words or self._shop.scanner.file(path).mentions(words)

    def _names(self) -> set[str]:
        files = map(self._shop.scanner.file, filter(self._uses_the_framework, self._files))
        in_files = (name for file in files for name in file.names)
        values = (
            flag.partition("=")[2]
            for flag in flags.values_of(self._own_flags, ["-D"])
            if "EXTENSION_NAME" not in flag
        )
        return {*in_files, *re.findall(r"[\w:]+", " ".join(values))}

    def _words(self) -> set[str]:
        return set(WORD.findall(" ".join(self._names())))

    def _digest_of_names(self) -> str:
        return digest.of_value(sorted(self._names()))

    def _note_key(self, what: str) -> str:
        job = self._shop.job
        return digest.of_value(
            [what, job.request.name, self._shop.name_of(self._source), job.environment["framework"]]
        )


def _is_redefined_in(folder: str, output: str) -> bool:
    return any(folder in line and "redefinition" in line for line in output.splitlines())
