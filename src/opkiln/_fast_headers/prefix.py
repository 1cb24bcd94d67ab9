"""Which umbrella headers a source starts with, so that a precompiled header may be put before it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opkiln._builder.scan import CONDITIONS, WORD, Scanner, header_name

# The umbrella headers include these themselves, in no fixed order, so order cannot matter.
_ORDERLESS = re.compile(
    r"Python\.h|(sys/(types|time|stat)|std\w+|assert|ctype|errno|float|inttypes|limits|math|omp|pthread|signal"
    r"|string|time|unistd|[a-z]*intrin|arm_neon)\.h|[a-z_]+"
)


class Prefix:
    """Reads up to the first text that could change what a header means, or be changed by it."""

    def __init__(self, scanner: Scanner, source: str, umbrella_headers: Mapping[str, str]) -> None:
        self._scanner, self._known_umbrellas = scanner, umbrella_headers
        self._seen: set[str] = set()
        self._values: dict[str, set[str]] = {}
        """The names in the text of each macro defined so far."""
        self._tested: set[str] = set()
        self.umbrella_headers: list[str] = []
        """Included whatever any #if says, in order."""
        self.defined: set[str] = set()
        """Macros defined before the last of them. A precompiled header must not mention these."""
        self.tested: set[str] = set()
        """Names that an #if before the last of them may depend on. It must not define these."""
        self._read(source, conditional=False)

    def _read(self, path: str, conditional: bool) -> bool:
        """Reads a file's directives, and returns False once the prefix has ended."""
        if path in self._seen:
            return True
        self._seen.add(path)
        file = self._scanner.file(path)
        guard, depth = file.guard(), 0
        for directive, text in file.statements:
            if directive == "ifndef" and text == guard and not depth:
                guard = None  # the define that follows counts, so this is true unless a header has that macro
            elif directive in CONDITIONS[:3] or (depth and directive in (*CONDITIONS, "else")):
                depth += directive in CONDITIONS[:3]
                self._test(_names(text))
            elif directive == "endif":
                depth = max(0, depth - 1)
            elif directive in ("define", "undef"):
                for name in WORD.findall(text)[:1]:
                    self._values.setdefault(name, set()).update(_names(text))
            elif directive == "include":
                if not self._include(path, text, conditional or bool(depth)):
                    return False
            elif (directive, text) != ("pragma", "once"):
                return False
        return True

    def _test(self, names: set[str]) -> None:
        pending = list(names)
        for name in pending:
            pending += self._values.get(name, set()).difference(pending)
        self._tested.update(pending)

    def _include(self, includer: str, text: str, conditional: bool) -> bool:
        if own := self._scanner.find(includer, text):
            return self._read(own, conditional)
        name = header_name(text) or ""
        if name in self._known_umbrellas and not conditional:
            if self._known_umbrellas[name] not in self.umbrella_headers:
                self.umbrella_headers.append(self._known_umbrellas[name])
                self.defined, self.tested = set(self._values), set(self._tested)
            return True
        return bool(_ORDERLESS.fullmatch(name))


def _names(text: str) -> set[str]:
    return set(WORD.findall(re.sub(r"\b\d\w*", "", text))) - {"defined"}
