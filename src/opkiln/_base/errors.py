"""The exceptions. Every message names a cause and a remedy."""

from __future__ import annotations

import os
from collections.abc import Iterable


class OpkilnError(RuntimeError):
    """Base of every error that opkiln raises."""

    __module__ = "opkiln"


class DeclarationError(OpkilnError):
    """A field, file or setting is wrong."""

    __module__ = "opkiln"


class UnavailableError(OpkilnError):
    """This machine lacks something that the extension needs."""

    __module__ = "opkiln"


class BuildError(OpkilnError):
    """Compiling or linking failed."""

    __module__ = "opkiln"
    _repeatable = False


class LoadError(OpkilnError):
    """A library exists, but cannot be loaded into this process."""

    __module__ = "opkiln"


def absolute(path: str) -> str:
    """Returns os.path.abspath(path), or raises an error that explains a deleted working directory."""
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise DeclarationError(
            f"{path!r} is relative to the working directory, which has been deleted. "
            "Change to another folder, or give a full path."
        ) from None


def repeatable_error(message: str) -> BuildError:
    """Returns a BuildError for which the sources are at fault, so that another process would meet it too."""
    error = BuildError(message)
    error._repeatable = True
    return error


def is_repeatable(error: BuildError) -> bool:
    return error._repeatable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, with a leading space; empty if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
