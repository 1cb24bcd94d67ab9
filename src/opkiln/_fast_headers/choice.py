"""Chooses the cheapest headers that give one source the same meaning, and backs off if they do not."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from opkiln._builder import diagnostics
from opkiln._builder.context import BuildContext
from opkiln._builder.objects import Unit
from opkiln._builder.runner import Outcome
from opkiln._builder.scan import WORD, header_name
from opkiln._builder.shortcuts import Headers
from opkiln._cache import digest
from opkiln._cache.path_map import is_within_any
from opkiln._cache.pins import Pin
from opkiln._fast_headers import pch, tuning
from opkiln._fast_headers.omissions import Omissions, find_omissions
from opkiln._fast_headers.pch_spec import spec_for
from opkiln._fast_headers.prefix import Prefix
from opkiln._fast_headers.support import Support
from opkiln._formats import PCH_SPECS
from opkiln._frameworks.recipe import HeaderRecipe, Overlay
from opkiln._toolchain import flags

_BLAMES_PRECOMPILED = re.compile(
    r"\[-W(error=)?invalid-pch\]|PCH|precompiled (header|file)|AST file|prefix\.h(\.gch)?'?: "
    r"|internal compiler error|frontend command failed|specialization of .* after instantiation"
)
_NEVER_DEFINED = re.compile(r"used but never defined|-Wundefined-(inline|internal)")


class SupportHeaders(Headers):
    """The headers of the source that defines the support object."""

    def __init__(self, support: Support, family: str) -> None:
        self._support, self._family = support, family

    def flags(self) -> list[str]:
        return flags.as_system(self.folders())

    def folders(self) -> list[str]:
        return [self._support.folder]

    def shown_folders(self) -> dict[str, str]:
        return {self._support.folder: "opkiln"}

    def tuning(self) -> tuple[Sequence[str], Mapping[str, str]]:
        return tuning.for_family(self._family)

    def needs_support(self, object_file: str) -> bool:
        return self._support.is_needed_by(object_file)


class HeaderChoice(Headers):
    """Lean, precompiled or stock headers for one source.

    It adds to `due` the name of a precompiled header that should be made after this build.
    """

    def __init__(
        self,
        context: BuildContext,
        recipe: HeaderRecipe,
        offered: Support | None,
        due: set[str],
        unit: Unit,
        folder: str,
    ) -> None:
        self._context, self._recipe, self._offered, self._due = context, recipe, offered, due
        self._source, self._language = source, language = unit
        self._compiler = context.compilers[language]
        self._own_flags = context.flags[language]
        self._extras_folder = os.path.join(folder, "extras")
        self.support: Support | None = None
        """The support object whose copy of the library's headers is searched before the original."""

        self._overlays: list[Overlay] = []
        self._extras: dict[str, list[str]] = {}
        self.specs: list[pch.PchSpec] = []
        """The precompiled headers that would serve this source, the best first."""
        self._precompiled: pch.Precompiled | None = None

        # One changes the order of an object's functions, and a wheel's bytes must not depend on the cache.
        self._no_precompiled = context.target.request.audience.wheel
        self._blamed: list[str] = []
        """Why it got the stock headers: names in the source or, failing those, a digest of all its names."""
        self._files = context.scanner.closure([source, *context.target.public_headers])
        missing_names = context.store.read_note(self._note_key("needs stock headers"))
        self._stock = (
            missing_names is not None
            and not context.force
            and set(missing_names) <= {*self._words(), self._digest_of_names()}
        )
        self._choose()

    @property
    def is_precompiled(self) -> bool:
        return self._precompiled is not None

    def accepts(self, spec: pch.PchSpec, contents: pch.PchContents) -> bool:
        return contents.fit(spec, self._prefix(), self._own_folders(spec))

    def expects_support(self) -> bool:
        """Tells whether the source's object is likely to need the support object."""
        return bool(self.support and re.search(self.support.recipe.used_by, "\n".join(self._names()), re.M))

    def flags(self) -> list[str]:
        folders = [*([self._extras_folder] if self._extras else []), *self.folders()]
        precompiled = self._precompiled.flags(self._compiler.family) if self._precompiled else []
        return [*flags.as_system(folders), *precompiled]

    def tuning(self) -> tuple[Sequence[str], Mapping[str, str]]:
        """Tunes the compiler only if all of the lean headers are in use, since it then has memory to spare."""
        is_lean = self._overlays == list(self._recipe.overlays)
        return tuning.for_family(self._compiler.family) if is_lean else ((), {})

    def needs_support(self, object_file: str) -> bool:
        return bool(self.support and self.support.is_needed_by(object_file))

    def shown_folders(self) -> dict[str, str]:
        folders = [self._extras_folder, *self.folders()]
        folders += [self._precompiled.folder] if self._precompiled else []
        return dict.fromkeys(folders, "opkiln")

    def precompiled_headers(self) -> list[str]:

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

        if outcome.out_of_memory or outcome.lacked_processes or outcome.status < 0:
            return None
        before, known = self._summary(), set(self._files)
        if self._precompiled and outcome.status and _BLAMES_PRECOMPILED.search(outcome.output):
            self._no_precompiled = True
        # A path of the source's own may lead to the original of a header that has been read as a copy.
        if self.support and outcome.status and _is_redefined_in(self.support.original, outcome.output):
            self._offered = None
        # Forced includes, and includes of macros, show only now.
        self._files = list(dict.fromkeys([*self._files, *filter(self._context.is_own, headers)]))
        self._choose(keep_precompiled=True)
        if (
            self._summary() == before
            and self._overlays
            and (missing_names := self._missing_names(outcome)) is not None
        ):
            self._stock = True
            self._blamed = sorted(self._words() & {*missing_names}) or [self._digest_of_names()]
            self._choose()
            return f"it needs the framework's full headers{f' for {min(missing_names)}' if missing_names else ''}"
        if self._summary() == before:
            return None
        if outcome.status:
            return "the precompiled header or the support object does not suit it"
        late = [path for path in self._files if path not in known and self._uses_the_framework(path)]
        return (
            f"{late[0] if late else 'a header'}, which only the compiler found, needs more of the framework"
        )

    def remember(self) -> None:

        if self._blamed:
            self._context.store.write_note(self._note_key("needs stock headers"), self._blamed)
        self._ask_for_precompiled_header()

    def _ask_for_precompiled_header(self) -> None:
        """Notes the best spec, and makes it due once the source is compiled a second time: a third is then likely."""
        if not self.specs:
            return
        store, spec = self._context.store, self.specs[0]
        if self._precompiled and set(spec.extras) <= set(self._precompiled.extras):
            return
        store.write_note(spec.name(), spec, PCH_SPECS)
        compiled_before = digest.of_value([self._note_key("compiled"), spec.key(), self._context.root])
        fits = self._context.target.settings.cache_size >= pch.ROOM_NEEDED
        if store.read_note(compiled_before) and fits and not store.read_note(spec.name()):
            self._due.add(spec.name())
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
                for umbrella_header in overlay.umbrella_headers if re.search(pattern, names, re.M) else ():
                    self._extras[umbrella_header] = list(
                        dict.fromkeys([*self._extras.get(umbrella_header, ()), *extras])
                    )
        for umbrella_header, listed in self._extras.items():
            path = os.path.join(self._extras_folder, umbrella_header)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(
                    [f"#include_next <{umbrella_header}>\n", *(f"#include <{name}>\n" for name in listed)]
                )

        prefix = self._prefix()
        self.support = self._offered if self._may_use_support(prefix) else None
        previous, self.specs = self.specs, []
        if self._language == "c++" and not self._no_precompiled:
            # One for a single umbrella header leaves the others to be read, but more sources can share it.
            for umbrella_headers in (
                prefix.umbrella_headers,
                *(
                    [umbrella_header]
                    for umbrella_header in prefix.umbrella_headers
                    if len(prefix.umbrella_headers) > 1
                ),
            ):
                if spec := spec_for(self._context, umbrella_headers, self.folders(), self._extras):
                    self.specs.append(spec)
        if not (keep_precompiled and self.specs == previous):
            found = (
                pch.find(self._context.store, spec, prefix, self._own_folders(spec)) for spec in self.specs
            )
            self._precompiled = next(filter(None, found), None)

    def _may_use_support(self, prefix: Prefix) -> bool:
        """Tells whether the library means in this source what it does in the support object, which has only flags."""
        if not self._offered or self._stock or flags.values_of(self._own_flags, flags.FORCED_INCLUDE_OPTIONS):
            return False
        recipe = self._offered.recipe
        configured = any(re.match(recipe.configured_by, name) for name in prefix.defined)
        return recipe.umbrella_header in prefix.umbrella_headers and not configured

    def _prefix(self) -> Prefix:
        return Prefix(self._context.scanner, self._source, self._recipe.umbrella_headers)

    def _own_folders(self, spec: pch.PchSpec) -> list[str]:
        return [folder for folder in self._compiler.include_dirs if folder not in spec.search]

    def _missing_names(self, outcome: Outcome) -> list[str] | None:
        """Returns the names for which the lean headers may have failed this source, or None if they did not."""
        if outcome.status:
            error = diagnostics.first_error(outcome.output, self._context.is_own)
            if error is None:
                return None
            path = os.path.join(self._context.root, error.file)
            linecache.checkcache(path)
            qualified = " ".join(name for name in self._names() if not name.isidentifier())
            namespaces = {*self._recipe.namespaces, *WORD.findall(qualified)}
            found = self._omissions()
            return (
                found.missing_names(error.message, linecache.getline(path, error.line), namespaces)
                if found
                else []
            )
        undefined = [line for line in outcome.output.splitlines() if _NEVER_DEFINED.search(line)]
        if any(is_within_any(line, self._context.fixed) for line in undefined):
            return []
        # An #if on a missing macro takes the other branch without a word.
        tested = {name for name in self._tested_macros() if re.match(self._recipe.doubtful_macros, name)}
        if tested and (found := self._omissions()):
            tested &= set(found.macros)
        return sorted(tested) or None

    def _tested_macros(self) -> set[str]:
        """Returns the names in the source's #if conditions, and in the macros that those expand."""
        files = list(map(self._context.scanner.file, self._files))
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

    def _omissions(self) -> Omissions | None:
        included = {
            header_name(text) for path in self._files for text in self._context.scanner.includes(path)
        }
        umbrella_headers = [
            umbrella_header
            for umbrella_header in self._recipe.umbrella_headers
            if umbrella_header in included
        ] or list(self._recipe.umbrella_headers)
        lean = [list(map(os.path.basename, self._overlay_folders())), self._extras]
        return find_omissions(
            self._context, umbrella_headers, [self._extras_folder, *self._overlay_folders()], lean
        )

    def _summary(self) -> object:
        return self._overlays, self._extras, self._precompiled, self.folders()

    def _overlay_folders(self) -> list[str]:
        return list(dict.fromkeys(overlay.folder for overlay in self._overlays))

    def folders(self) -> list[str]:
        return [*self._overlay_folders(), *([self.support.folder] if self.support else [])]

    def _uses_the_framework(self, path: str) -> bool:
        """Tells whether a file may use the framework.

        A header that never names it, such as CUDA's or CUTLASS's, has its own meaning for any name.
        """
        words = self._recipe.named_by
        return path == self._source or not words or self._context.scanner.file(path).mentions(words)

    def _names(self) -> set[str]:
        files = map(self._context.scanner.file, filter(self._uses_the_framework, self._files))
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
        target = self._context.target
        return digest.of_value(
            [what, target.request.name, self._context.name_of(self._source), target.environment["framework"]]
        )


def _is_redefined_in(folder: str, output: str) -> bool:
    return any(folder in line and "redefinition" in line for line in output.splitlines())
