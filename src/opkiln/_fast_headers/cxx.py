"""Compiles a C++ source from a slice of its preprocessed text.

The slice has a head, which is most of the libraries' text and may be precompiled, and a rest. The source's lines after
its last #include are compiled as they were typed, so that messages point into macros' arguments.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._builder import depfile
from opkiln._builder.runner import Outcome
from opkiln._cache import digest
from opkiln._fast_headers import heads
from opkiln._fast_headers import tail as tails
from opkiln._fast_headers.slicing import Slice, Slicer, is_sources_own, require_no_trap
from opkiln._fast_headers.steps import GCC_TUNING, Steps
from opkiln._toolchain import flags

_MIDDLE, _SEED = "middle.h", "levels"
_AS_CUDA = ("-x", "cuda", "-nocudainc")


class Command(NamedTuple):
    """How to compile one source."""

    source: str
    argv: Sequence[str]
    """The compiler and its flags."""
    family: str
    label: str
    """Names the source for people."""
    history: str
    """Names the source among all that are compiled with this cache."""
    may_precompile: bool = False
    is_users: bool = False
    """Whether it is likely to be edited, so that its head is precompiled after its first compile already."""
    launcher: Sequence[str] = ()
    listing: Sequence[str] = ()
    """The flags that overrule a -MMD, with RULE for the file."""
    language: str = "c++"
    action: Sequence[str] = ("-c",)
    """The flags that only the last step needs."""
    options: Sequence[str] = ("--support",)
    """The slicer's."""
    is_typed: bool = True
    """False for a source that a tool has written."""
    is_cached: bool = False
    """Whether an edit may well leave the slice as it was. Its tail is then sliced too."""

    def tuning(self) -> Sequence[str]:
        return GCC_TUNING if self.family == "gcc" and not self.launcher else ()


class Made(NamedTuple):
    files: list[str]
    precompiled: bool
    """Whether its bytes may depend on what the cache held."""


class CxxCompile:
    def __init__(self, steps: Steps, slicer: Slicer, command: Command) -> None:
        self._steps, self._slicer, self._command = steps, slicer, command
        self._argv = flags.for_preprocessed(command.argv, steps.pool.cwd)
        # Others get no macros back: a launcher's cache would miss, and -pedantic refuses line markers in a source.
        self._as_source = not command.launcher and not any("pedantic" in flag for flag in self._argv)
        self._history = steps.key([command.history, *self._argv, *command.options])
        self._typed = (
            tails.split(command.source)
            if command.is_typed and self._as_source and not command.is_cached
            else None
        )
        self._may_precompile = command.may_precompile and self._as_source
        self._earlier = steps.find(self._history) if self._may_precompile else None
        self.text = f"{steps.folder()}/text.ii"
        self.headers: list[str] = []
        self.slice: Slice | None = None
        self.has_typed_tail = False

    def run(self, known_headers: Sequence[str] = ()) -> Made | None:
        """Returns what it has made, or None if the text is not to be sliced. Raises StepFailed."""
        guess = self._guess()
        guessed = None
        if guess:
            guessed = self._steps.together(
                lambda: self._compile(*guess), lambda: self._prepare(known_headers)
            )[0]
        else:
            self._prepare(known_headers)
        if not self.slice:
            return None
        sliced, steps = self.slice, self._steps
        body, key = self._body(sliced), steps.key(["head", *self._argv], [f"{sliced.folder}/head.ii"])
        found = steps.find(key) if self._may_precompile else None

        def compile_source() -> tuple[Sequence[str], str]:
            header = steps.pool.store.path(found["artifact"]) if found else None
            outcome, path = guessed if guessed and guess == (header, body) else self._compile(header, body)
            # The head's templates were instantiated before the source could complete or specialize anything.
            if header and outcome.status and not is_sources_own(outcome, [sliced], None):
                outcome, path = self._compile(None, body)
            steps.accept(require_no_trap(outcome, path))
            return [path], outcome.output

        def get_object() -> Sequence[str]:
            if not self._command.is_cached:
                return compile_source()[0]
            argv = [key, *self._command.action, str(self._may_precompile)]
            return steps.cached(argv, [f"{sliced.folder}/rest.ii"], compile_source)

        paths, support = steps.together(get_object, lambda: support_objects(steps, self._command, sliced))
        if self._may_precompile:
            self._remember(sliced, key)
            if not found and (self._earlier or self._command.is_users):
                heads.precompile_in_background(steps.pool.store, self._history)
        return Made([*paths, *support], bool(found or self._earlier))

    def _prepare(self, known_headers: Sequence[str] = ()) -> None:
        """Preprocesses and slices the source."""
        steps, command, rule = self._steps, self._command, f"{self.text}.d"
        listing = [*depfile.flags(rule), *(rule if flag == "RULE" else flag for flag in command.listing)]
        argv = [
            *command.argv,
            "-x",
            command.language,
            "-E",
            *(["-dD"] if self._typed else []),
            command.source,
        ]
        argv += ["-fno-working-directory"] if command.family == "gcc" else []
        steps.together(
            lambda: steps.run([*argv, *listing, "-o", self.text], [self.text, rule]),
            lambda: self._slicer.program(steps),
        )
        self.headers = depfile.read_depfile(rule, steps.pool.cwd)
        if not command.is_typed:  # its folder is another in each build
            text, folder = Path(self.text), os.fsencode(os.path.dirname(command.source))
            text.write_bytes(text.read_bytes().replace(b'"%s/' % folder, b'"'))
        options = [*command.options, *(["--tail", str(self._typed.line)] if self._typed else [])]
        # What an earlier compile needed stays, so that its precompiled header serves until an edit needs more.
        options += (
            ["--seed", steps.pool.store.path(self._earlier["artifact"], _SEED)] if self._earlier else []
        )
        self.slice = self._slicer.slice(steps, self.text, [*self.headers, *known_headers], options)

    def _body(self, sliced: Slice) -> bytes:
        """Returns all that follows the head."""
        rest, expanded = sliced.read("rest.ii"), sliced.read("tail.ii")
        if self._typed and (macros := tails.restored_macros(self._typed, sliced, self._expand)):
            Path(sliced.folder, _MIDDLE).write_bytes(rest + macros)
            self.has_typed_tail = True
            return rest + macros + self._typed.tail
        return rest + expanded

    def _expand(self, text: bytes) -> bytes | None:
        source = self._write_source(text)
        argv = [
            *self._argv,
            _hiding(os.path.dirname(source)),
            *self._kind(),
            "-w",
            "-E",
            source,
            "-o",
            f"{source}.ii",
        ]
        return (
            None if self._steps.attempt(argv, [f"{source}.ii"]).status else Path(f"{source}.ii").read_bytes()
        )

    def _compile(self, header: str | None, body: bytes) -> tuple[Outcome, str]:
        command = self._command
        if header:
            forced, source = heads.flags_to_use(header, command.family), self._write_source(body)
        else:
            assert self.slice
            forced, source = [], self._write_source(self.slice.read("head.ii") + body)
        output = f"{os.path.dirname(source)}/unit.{'s' if '-S' in command.action else 'o'}"
        argv = [*command.launcher, *self._argv, _hiding(os.path.dirname(source)), *forced, *self._kind()]
        return self._steps.attempt(
            [*argv, *command.action, source, "-o", output], [output], command.tuning()
        ), output

    def _guess(self) -> tuple[str, bytes] | None:
        """Returns what the compile will read if only the source's tail was edited, and needs nothing new."""
        if not (self._earlier and self._typed):
            return None
        data, store = self._earlier["data"], self._steps.pool.store
        is_tail_edit = data["before"] == self._typed.before and data["tail"] != digest.of_bytes(
            self._typed.tail
        )
        if is_tail_edit and (header := self._steps.find(data["header"])):
            with contextlib.suppress(FileNotFoundError):
                middle = Path(store.path(self._earlier["artifact"], _MIDDLE)).read_bytes()
                return store.path(header["artifact"]), middle + self._typed.tail
        return None

    def _remember(self, sliced: Slice, key: str) -> None:
        """Stores what the source's next compile, and the making of its precompiled head, will need."""
        steps, command, typed = self._steps, self._command, self._typed
        data = {
            "header": key,
            "before": typed and typed.before,
            "tail": typed and digest.of_bytes(typed.tail),
        }
        os.replace(f"{sliced.folder}/head.ii", f"{sliced.folder}/{heads.TEXT}")
        files = filter(os.path.exists, (f"{sliced.folder}/{name}" for name in (_SEED, _MIDDLE, heads.TEXT)))
        artifact = steps.keep(self._history, "objects", command.label, list(files), data)
        argv = [*self._argv, *(self._kind() if command.family == "clang" else ["-x", "c++-header"])]
        head = heads.Head(command.label, key, artifact, argv, command.family, steps.pool.cwd)
        heads.write(steps.pool.store, self._history, head)

    def _write_source(self, text: bytes) -> str:
        name = os.path.basename(self._command.source) + ("" if self._as_source else ".ii")
        Path(path := f"{self._steps.folder()}/{name}").write_bytes(text)
        return path

    def _kind(self) -> list[str]:
        if self._command.language == "cuda":
            return [*_AS_CUDA]
        return ["-x", "c++"] if self._as_source else []


def support_objects(steps: Steps, command: Command, sliced: Slice) -> Sequence[str]:
    """Returns the object of the functions that the slice has set apart, if there are any. Edits seldom change it."""
    if not sliced.has_support():
        return []
    source, output = (f"{sliced.folder}/opkiln_support.{suffix}" for suffix in ("ii", "o"))
    argv = [
        word for word in flags.for_preprocessed(command.argv, steps.pool.cwd) if "random-seed" not in word
    ]

    argv += _AS_CUDA if command.language == "cuda" else ()

    def make() -> tuple[Sequence[str], str]:
        whole = [*command.launcher, *argv, _hiding(sliced.folder), "-w", "-c", source, "-o", output]
        steps.accept(require_no_trap(steps.attempt(whole, [output], command.tuning()), output))
        return [output], ""

    return steps.cached(argv, [source], make)


def _hiding(folder: str) -> str:
    return f"-ffile-prefix-map={folder}=."
