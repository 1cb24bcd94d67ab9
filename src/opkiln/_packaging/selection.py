"""Which extensions a wheel's build is to compile, as OPKILN_FRAMEWORKS, OPKILN_PREBUILD and OPKILN_TARGET say."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from opkiln._base.errors import DeclarationError, did_you_mean
from opkiln._base.settings import read
from opkiln._platform.cross import PLATFORMS
from opkiln._spec.request import FRAMEWORKS, Request
from opkiln._target import adapter_for, cross


class Selection:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.frameworks = _chosen_frameworks()
        """Each with its version, such as "==2.13.0". None: whichever are installed."""
        words = [word for word in re.split(r"[\s,]+", read("OPKILN_PREBUILD")) if word]
        self.platform: str | None = read("OPKILN_TARGET")
        if self.platform:
            _require_among("OPKILN_TARGET", self.platform, PLATFORMS)
        names = [request.name for request in requests]
        self._everything, self.nothing = words == ["all"], words == ["none"]
        self._named = [] if self._everything or self.nothing else words
        for word in self._named:
            _require_among("OPKILN_PREBUILD", word, [*names, "all", "none"] if len(words) == 1 else names)

    def wants(self, request: Request) -> bool:
        if self._named or self.nothing:
            return request.name in self._named
        if self.platform and request.framework not in cross.FRAMEWORKS and not self._everything:
            return False
        needed = {
            each.framework for each in request.with_dependencies() if adapter_for(each.framework).distribution
        }
        return self.frameworks is None or needed <= self.frameworks.keys()

    def insists(self) -> bool:
        """Returns whether failing to build a wanted extension fails the wheel. Another platform may not compile it."""
        return self._everything or bool(self._named or self.platform)


def _chosen_frameworks() -> dict[str, str] | None:
    text = read("OPKILN_FRAMEWORKS")
    if text.lower() in ("", "none"):
        return {} if text else None
    spellings = {adapter_for(name).distribution or name: name for name in FRAMEWORKS} | {
        n: n for n in FRAMEWORKS
    }
    chosen = {}
    # A comma may also be part of a version: torch>=2.10,<2.14.
    for entry in re.split(r"\s*,\s*(?=[A-Za-z]|$)", text):
        if entry:
            name, version = (
                re.split(r"(?<=\w)(?=[^\w-]|$)", entry + " ", maxsplit=1)
                if entry[0].isalpha()
                else (entry, "")
            )
            _require_among("OPKILN_FRAMEWORKS", name, spellings)
            if not re.fullmatch(
                r"(\[[\w,-]+\])?\s*([<>=!~]=?=?\s*[\w.*+!-]+\s*,?\s*)*", version
            ) or re.search(r"(?<![<>=!~])=(?!=)", version):
                raise DeclarationError(
                    f"OPKILN_FRAMEWORKS has {entry!r}. Write a version as pip does: torch==2.13.0."
                )
            chosen[spellings[name]] = version.strip()
    return chosen


def _require_among(variable: str, word: str, choices: Collection[str]) -> None:
    if word not in choices:
        raise DeclarationError(
            f"{variable} has {word!r}, which is not one of {', '.join(choices)}.{did_you_mean(word.lower(), choices)}"
        )
