"""Reads the lists of files that compiler and linker say they read."""

from __future__ import annotations

import os
import re

TARGET = "unit"
_WORD = re.compile(r"(?:\\[ \t#]|[^ \t\n])+")


def read_depfile(path: str, cwd: str) -> list[str]:
    with open(path, "rb") as file:
        return parse_rule(os.fsdecode(file.read()), cwd)


def parse_rule(text: str, cwd: str) -> list[str]:
    """The prerequisites of the first rule."""
    rule = text.replace("\\\n", " ").partition("\n")[0]
    words = _WORD.findall(re.split(r":(?: |$)", rule, maxsplit=1)[-1])
    names = (re.sub(r"\\([ \t#])", r"\1", word) if "\\" in word else word for word in words)
    return list(dict.fromkeys(_absolute(name.replace("$$", "$"), cwd) for name in names))


def parse_link_trace(output: str, cwd: str) -> list[str]:
    """Every linker has `--trace`, which prints a path, `archive(member)`, `(archive)member` or `-lx (path)`."""
    found = []
    for line in dict.fromkeys(output.splitlines()):
        line = line.removeprefix("trace: ")  # noqa: PLW2901
        spellings = (line, line.rpartition("(")[0], line.partition("(")[2].rpartition(")")[0])
        paths = (_absolute(spelling, cwd) for spelling in spellings if spelling)
        found += [path for path in paths if os.path.isfile(path)][:1]
    return list(dict.fromkeys(found))


def _absolute(name: str, cwd: str) -> str:
    return name if name[0] == "/" else os.path.join(cwd, name.removeprefix("./"))
