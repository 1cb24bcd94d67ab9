"""Settings, read from the environment at each load."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from opkiln._errors import DeclarationError, absolute
from opkiln._records import NamedTuple

_T = TypeVar("_T")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


class Settings(NamedTuple):
    cache_dir: str | None
    cache_size: int
    jobs: int | None
    jit: bool
    verbose: bool
    fast_headers: bool
    remote: str | None
    remote_push: bool
    signing_key: str | None
    trusted_keys: str | None
    """Empty is not None: a key that a script failed to read must not turn the check off."""
    shared_slots: Callable[[int], AbstractContextManager[object]] | None = None
    """Holds that many of `jobs` for a compile, where several builds run at once and share them."""
    counts_files: bool = False
    """Whether `jobs` came from MAX_JOBS, which as in torch counts files and not nvcc's threads."""


def read_settings() -> Settings:
    jobs = _read("OPKILN_JOBS", _count, "a whole number above 0", None)
    return Settings(
        counts_files=not jobs and bool(_max_jobs()),
        cache_dir=_cache_dir(),
        cache_size=_read("OPKILN_CACHE_SIZE", parse_size, "a size such as 500M or 10G", 5 * 2**30),
        jobs=jobs or _max_jobs(),
        jit=_switch("OPKILN_JIT", True),
        verbose=_switch("OPKILN_VERBOSE", False),
        fast_headers=_switch("OPKILN_FAST_HEADERS", True),
        remote=os.environ.get("OPKILN_REMOTE", "").strip() or None,
        remote_push=_switch("OPKILN_REMOTE_PUSH", False),
        signing_key=os.environ.get("OPKILN_SIGNING_KEY"),
        trusted_keys=os.environ.get("OPKILN_TRUSTED_KEYS"),
    )


def read_launcher() -> tuple[str, ...]:
    return tuple(_read("OPKILN_LAUNCHER", _split, "balanced quotes", []))


def read_words(variable: str) -> list[str]:
    """A variable such as CXXFLAGS, split into arguments as a shell would split it."""
    return _read(variable, _split, "balanced quotes", [])


def parse_size(text: str) -> int:
    text = text.lower().removesuffix("b").removesuffix("i")
    unit = text[-1:] if text[-1:] in _UNITS else ""
    size = float(text.removesuffix(unit)) * _UNITS[unit]
    if not 0 <= size < 2**63:
        raise ValueError(text)
    return int(size)


def _read(variable: str, parse: Callable[[str], _T], expected: str, default: _T) -> _T:
    text = os.environ.get(variable, "").strip()
    try:
        return parse(text) if text else default
    except (ValueError, KeyError):
        raise DeclarationError(
            f"{variable} is {text!r}, but it needs {expected}. Correct or unset it."
        ) from None


def _split(text: str) -> list[str]:
    import shlex

    return shlex.split(text)


def _switch(variable: str, default: bool) -> bool:
    meanings = dict.fromkeys(("1", "true", "yes", "on"), True)
    meanings |= dict.fromkeys(("0", "false", "no", "off"), False)
    return _read(variable, lambda text: meanings[text.lower()], "1 or 0", default)


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _max_jobs() -> int | None:
    # Other tools own MAX_JOBS, so a value that means nothing here is ignored, as torch ignores it.
    text = os.environ.get("MAX_JOBS", "")
    return int(text) or None if text.isdecimal() else None


def _cache_dir() -> str | None:
    if chosen := os.environ.get("OPKILN_CACHE_DIR"):
        return absolute(os.path.expanduser(chosen))
    if parent := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return absolute(os.path.join(os.path.expanduser(parent), "opkiln"))
    parent = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(parent):
        home = os.path.expanduser("~")
        if not os.path.isdir(home):
            return None
        parent = os.path.join(home, ".cache")
    return absolute(os.path.join(parent, "opkiln"))
