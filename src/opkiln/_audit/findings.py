"""What an audit gives back. `wording` has the sentences."""

from __future__ import annotations

from typing import NamedTuple

from opkiln._base.errors import OpkilnError


class AuditError(OpkilnError):
    """The input cannot be audited. The message is one line."""


class Finding(NamedTuple):
    case: str
    """The verdict, and after a dot the circumstance that decides the remedy: "hidden.framework"."""
    subject: str
    """A symbol as it is in the file, a library's name, or a folder."""
    user: str
    """The file that needs the subject, or the place that declares it."""
    holder: str = ""
    """The file in which the evidence was found."""
    others: tuple[str, ...] = ()
    """Symbols, files or places that bear on it."""
    detail: str = ""
    framework: str = ""
    loaded: bool = False
    """Whether the holder is in this process already."""

    @property
    def verdict(self) -> str:
        return self.case.partition(".")[0]


class Stability(NamedTuple):
    """Whether a file keeps to its framework's stable ABI."""

    file: str
    framework: str
    oldest: str | None
    """The first version that it runs on, like all later ones. None if it is tied to one."""
    symbols: list[str]
    """Those that tie it, or those that keep it from an older version."""
    sources: list[str]
    """Those that use the symbols that tie it, where that is known."""


class Report(NamedTuple):
    libraries: list[str]
    problems: list[Finding]
    """Each keeps a library from loading."""
    warnings: list[Finding]
    frameworks: list[str]
    """To be imported first."""
    stability: list[Stability]
