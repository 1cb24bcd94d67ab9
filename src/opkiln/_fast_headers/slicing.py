"""Builds and runs the slicer, whose source is in `slicer/`, and judges the failures of what it has sliced."""

from __future__ import annotations

import collections
import contextlib
import functools
import linecache
import os
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _platform
from opkiln._base import log
from opkiln._base.errors import UnavailableError
from opkiln._builder import diagnostics
from opkiln._builder.runner import Outcome
from opkiln._cache import digest
from opkiln._cache.path_map import is_within_any
from opkiln._fast_headers.steps import StepFailed, Steps
from opkiln._platform.binary import BinaryError

SMALLEST_TEXT = 1_500_000
"""Less preprocessed text than this compiles in about the time that slicing would take."""
SOURCES = Path(__file__).with_name("slicer")
TRAP = "opkiln_sliced_away"
# A folder of which one source reads this many headers holds a library, such as Eigen or CUTLASS.
_HEADERS_OF_A_LIBRARY = 40
# They emit unused code, write files beside the object, or change what the preprocessor reads or writes.
_NEEDS_THE_WHOLE_TEXT = re.compile(
    r"-(fkeep-|femit-all|fno-toplevel|fno-eliminate-unused|-?coverage|fprofile-(arcs|instr|generate)|ftest-coverage"
    r"|g(gdb)?3|gsplit-dwarf|-?save-temps|fdump-|fstack-usage|ftime-trace|fmodules|fcxx-modules|include-|-include"
    r"|-imacros|finput-charset|fdirectives-only|trigraphs|fopenmp-targets|fsycl|x|(C|CC|P)$)"
)
_IS_ABOUT_A_NAME = re.compile(
    r"declared|not a member|no member|does not name|is not a|undefined|unknown type|no (type|template) named"
)
# The class that lacks the name, and the compiler's suggestion, were found, and so say nothing against the slice.
_BESIDE_THE_NAME = re.compile(r"^.* has no member|(?<=') in '.*|did you mean.*")
_MAY_BE_THE_SLICE = re.compile(
    r"operator|incomplete|private|protected|static.assert|redefin|redeclar|conflict|ambiguous|Werror|specializ"
    r"|invalid operands|constant expression|storage size|initializer but|decompos"
)


class Slice(NamedTuple):
    folder: str
    """It has the files that `slicer/main.cpp` describes."""
    libraries: Sequence[str]

    def read(self, name: str) -> bytes:
        return Path(self.folder, name).read_bytes()

    def has_support(self) -> bool:
        return os.path.exists(f"{self.folder}/opkiln_support.ii")

    def names(self, listing: str) -> list[str]:
        return os.fsdecode(self.read(listing)).split()


class Slicer:
    """The slicer as one build has it. It is compiled when it is first needed, with the build's C++ compiler."""

    def __init__(
        self, cxx: Sequence[str], identity: object, libraries: Sequence[str], search: Sequence[str]
    ) -> None:
        """`libraries` are the folders that surely hold no code of the user's, and `search` all include folders."""
        self.arguments = [list(cxx), identity, list(libraries), list(search)]
        self._cxx, self._identity, self._libraries, self._search = cxx, identity, libraries, search
        self._lock, self._program = threading.Lock(), ""
        self._has_tried = False

    def program(self, steps: Steps) -> str | None:
        """Returns its path, or None if this compiler cannot build it."""
        with self._lock:
            if not self._has_tried:
                # It takes no slot, since all that wait for one would then wait for it.
                pool = steps.pool._replace(force=False, slots=contextlib.nullcontext)
                own = Steps(pool, [self._identity, _platform.machine()])
                self._has_tried, self._program = True, f"{own.folder()}/slicer"
                flags = [
                    "-std=c++17",
                    "-O1",
                    "-w",
                    "-pipe",
                    "-fno-exceptions",
                    "-fno-rtti",
                    "-fno-sanitize=all",
                ]
                argv = [*self._cxx, *flags, str(SOURCES / "main.cpp"), "-o", self._program]
                try:
                    own.run_cached(argv, _source_files(), [self._program])
                except StepFailed as failure:
                    log.warn_once(
                        f"sources are compiled unsliced, since {self._cxx[0]} cannot build the slicer"
                    )
                    log.detail(failure.outcome.output, verbose=False)
        return self._program if os.path.exists(self._program) else None

    def slice(
        self, steps: Steps, text: str, headers: Collection[str], options: Sequence[str]
    ) -> Slice | None:
        """Slices a preprocessed file that has read `headers`. Returns None if it is to be compiled as it is."""
        if os.path.getsize(text) < SMALLEST_TEXT or not (program := self.program(steps)):
            return None
        folder, libraries = steps.folder(), self._libraries_among(headers)
        cwd = f"{steps.pool.cwd}/"
        # The compiler names a file as the flags have named its folder.
        spellings = dict.fromkeys(each for path in libraries for each in (path, path.removeprefix(cwd)))
        listed = [word for path in spellings for word in ("--library", f"{path}/")]
        try:
            outcome = steps.attempt([program, text, folder, *options, *listed], [f"{folder}/done"])
        except UnavailableError as error:  # a cross compiler has built it for another machine
            log.warn_once(
                f"sources are compiled unsliced, since the slicer that {self._cxx[0]} builds does not run here"
            )
            log.detail(str(error), verbose=False)
            return None
        if outcome.status:
            log.detail(f"not sliced: {outcome.output.strip()}", verbose=False)
        return None if outcome.status else Slice(folder, libraries)

    def _libraries_among(self, headers: Iterable[str]) -> list[str]:
        known = tuple(f"{folder}/" for folder in self._libraries)
        others = [path for path in headers if not path.startswith(known)]
        counts = collections.Counter(
            f"{folder}/{top}"
            for folder in self._search
            for path in others
            if path.startswith(f"{folder}/")
            for top, slash, _ in [path[len(folder) + 1 :].partition("/")]
            if slash and top != ".."
        )
        large = [folder for folder, count in counts.items() if count >= _HEADERS_OF_A_LIBRARY]
        # One that only holds another, as `third_party` does, may hold the user's code too.
        return [
            *self._libraries,
            *(one for one in large if not any(other.startswith(f"{one}/") for other in large)),
        ]


def suits(argv: Iterable[str]) -> bool:
    """Tells whether a command gives the same object for a slice as for the whole text."""
    return not any(map(_NEEDS_THE_WHOLE_TEXT.match, argv))


def version() -> str:
    return digest.of_value([digest.of_file(path)[0] for path in _source_files()])


@functools.cache
def _source_files() -> list[str]:
    return sorted(map(str, SOURCES.glob("*.*")))


def require_no_trap(outcome: Outcome, path: str) -> Outcome:
    """Turns a compile's success into a failure if its product needs a function that has lost its body."""
    data = b"" if outcome.status else Path(path).read_bytes()
    if TRAP.encode() not in data:
        return outcome
    # Debug information names such functions too.
    with contextlib.suppress(BinaryError), _platform.open_binary(path) as unit:
        if b".gnu.lto_" not in data and not any(TRAP in symbol.name for symbol in unit.static_symbols()):
            return outcome
    return outcome._replace(status=1, output=f"{path} needs a function that was sliced away")


def is_sources_own(outcome: Outcome, slices: Sequence[Slice], exact: Collection[str] | None) -> bool:
    """Tells whether the whole text would fail as the sliced one has, and with the same first message.

    That is so of most errors in the user's code, where every name finds all that it would find in the whole text.
    `exact` are the files whose macros the compiler has expanded itself, or None if the plain compile has none such.
    """
    if outcome.out_of_memory or outcome.lacked_processes:
        return True
    error = diagnostics.first_error(outcome.output, lambda path: True)
    if not error:
        return False
    path = os.path.join(outcome.cwd, error.file)
    work = os.path.dirname(slices[0].folder)
    is_users = os.path.exists(path) and not any(
        is_within_any(path, [work, *each.libraries]) for each in slices
    )
    if not is_users or _MAY_BE_THE_SLICE.search(error.message):
        return False
    if _IS_ABOUT_A_NAME.search(error.message):
        complaint = _BESIDE_THE_NAME.sub("", error.message)
        subject = re.findall(r"""['"](?:[\w:]*::)?(\w+)['"]""", complaint)
        if {name for each in slices for name in each.names("doubtful")}.intersection(subject):
            return False
    # The preprocessor puts all lines of a macro's arguments on the first.
    linecache.checkcache(path)
    line = linecache.getline(path, error.line)
    return exact is None or path in exact or line.count("(") <= line.count(")")
