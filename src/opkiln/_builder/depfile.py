"""Reads the list of files that a compiler says it read."""

from __future__ import annotations

import os
import re

TARGET = "unit"
_WORD = re.compile(r"(?:\\[ \t#]|[^ \t\n])+")


def flags(rule: str) -> list[str]:
    """Returns the flags that have a compiler write its list to the file `rule`."""
    return ["-MD", "-MT", TARGET, "-MF", rule]


def read_depfile(path: str, cwd: str) -> list[str]:
    with open(path, "rb") as file:
        return parse_rule(os.fsdecode(file.read()), cwd)


def parse_rule(text: str, cwd: str) -> list[str]:
    """Returns the prerequisites of the first rule, as absolute paths."""
    rule = text.replace("\\\n", " ").partition("\n")[0]
    words = _WORD.findall(re.split(r":(?: |$)", rule, maxsplit=1)[-1])
    names = (re.sub(r"\\([ \t#])", r"\1", word) if "\\" in word else word for word in words)
    return list(dict.fromkeys(_absolute(name.replace("$$", "$"), cwd) for name in names))


def _absolute(name: str, cwd: str) -> str:
    return name if name[0] == "/" else os.path.join(cwd, name.removeprefix("./"))
