"""The table of opkiln's environment variables. They are read at each load."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from opkiln._base.errors import DeclarationError, absolute
from opkiln._base.namedtuple import NamedTuple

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
    """Whether `jobs` came from MAX_JOBS, which as in torch counts files and not a GPU compiler's threads."""
    emulate: bool = False
    debug: bool = False
    sanitize: bool = False
    record: str | None = None


class Variable(NamedTuple):
    syntax: tuple[Callable[[str], Any], str]
    """The function that parses its text, and what that needs, for an error."""
    default: Any
    shown_default: str
    meaning: str
    """Its row in docs/reference.md, which `make docs` writes."""


def read_settings() -> Settings:
    jobs = read("OPKILN_JOBS")
    return Settings(
        cache_dir=_cache_dir(),
        cache_size=read("OPKILN_CACHE_SIZE"),
        jobs=jobs or _max_jobs(),
        jit=read("OPKILN_JIT"),
        verbose=read("OPKILN_VERBOSE"),
        fast_headers=read("OPKILN_FAST_HEADERS"),
        remote=read("OPKILN_REMOTE"),
        remote_push=read("OPKILN_REMOTE_PUSH"),
        signing_key=read("OPKILN_SIGNING_KEY"),
        trusted_keys=read("OPKILN_TRUSTED_KEYS"),
        counts_files=not jobs and bool(_max_jobs()),
        emulate=read("OPKILN_EMULATE"),
        debug=read("OPKILN_DEBUG"),
        sanitize=read("OPKILN_SANITIZE"),
        record=read("OPKILN_RECORD"),
    )


def read(name: str) -> Any:
    """Returns the value of a variable of the table."""
    variable = VARIABLES[name]
    if variable.syntax is _VERBATIM:
        return os.environ.get(name)
    return _read(name, *variable.syntax, variable.default)


def read_words(variable: str) -> list[str]:
    """Returns a variable such as CXXFLAGS, split into arguments as a shell would split it."""
    return _read(variable, *_WORDS, [])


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
    except ValueError:
        raise DeclarationError(
            f"{variable} is {text!r}, but it needs {expected}. Correct or unset it."
        ) from None


def _split(text: str) -> list[str]:
    import shlex

    return shlex.split(text)


def _switch(text: str) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(text.lower()) >= 4


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _max_jobs() -> int | None:
    # Other tools own MAX_JOBS, so a value that means nothing here is ignored, as torch ignores it.
    text = os.environ.get("MAX_JOBS", "")
    return int(text) or None if text.isdecimal() else None


def _cache_dir() -> str | None:
    if chosen := read("OPKILN_CACHE_DIR"):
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


_SWITCH, _WORDS = (_switch, "1 or 0"), (_split, "balanced quotes")
_TEXT, _VERBATIM = (str, "text"), (str, "any text, even none")
VARIABLES = {
    "OPKILN_CACHE_DIR": Variable(
        _VERBATIM,
        None,
        "`~/.cache/opkiln`",
        "The cache. If unset, `opkiln` inside `TORCH_EXTENSIONS_DIR` or `XDG_CACHE_HOME` comes first.",
    ),
    "OPKILN_CACHE_SIZE": Variable(
        (parse_size, "a size such as 500M or 10G"), 5 * 2**30, "`5G`", "Its size limit."
    ),
    "OPKILN_JOBS": Variable(
        (_count, "a whole number above 0"),
        None,
        "what fits",
        "Parallel compiles. If unset, `MAX_JOBS`; else what the cores, the free memory and the limit of "
        "processes allow, within the cgroup's limits, or what a launcher's hosts take.",
    ),
    "OPKILN_JIT": Variable(_SWITCH, True, "`1`", "`0`: never compile."),
    "OPKILN_VERBOSE": Variable(_SWITCH, False, "`0`", "`1`: show commands and compiler warnings on stderr."),
    "OPKILN_FAST_HEADERS": Variable(
        _SWITCH,
        True,
        "`1`",
        "`0`: compile each source whole, with one plain command and no precompiled header.",
    ),
    "OPKILN_EMULATE": Variable(
        _SWITCH, False, "`0`", "`1`: [run CUDA sources on the CPU](debugging.md#cuda-without-a-gpu)."
    ),
    "OPKILN_DEBUG": Variable(
        _SWITCH,
        False,
        "`0`",
        "`1`: build with debug information and [checks](debugging.md#checks-while-it-runs).",
    ),
    "OPKILN_SANITIZE": Variable(
        _SWITCH,
        False,
        "`0`",
        "`1`: build with [sanitizers](debugging.md#sanitizers). `opkiln run --sanitize` sets it.",
    ),
    "OPKILN_RECORD": Variable(
        _TEXT,
        None,
        "none",
        "The file in which each extension that is used is [recorded](clusters.md#record-a-run-and-build-what-it-used). "
        "`opkiln run --record` sets it.",
    ),
    "OPKILN_LAUNCHER": Variable(
        _WORDS,
        (),
        "none",
        "`distcc`, `sccache` or another [launcher](clusters.md#distributed-compiles) of compiles.",
    ),
    "OPKILN_REMOTE": Variable(
        _TEXT,
        None,
        "none",
        "The [remote cache](clusters.md): an `s3://`, `gs://`, `az://` or `https://` URL, or a folder.",
    ),
    "OPKILN_REMOTE_PUSH": Variable(_SWITCH, False, "`0`", "`1`: write each new build to it."),
    "OPKILN_SIGNING_KEY": Variable(
        _VERBATIM, None, "none", "The Ed25519 key that [signs](clusters.md#trust) what is pushed."
    ),
    "OPKILN_TRUSTED_KEYS": Variable(
        _VERBATIM, None, "none", "The public keys of which one must have signed a remote entry."
    ),
    "OPKILN_FRAMEWORKS": Variable(
        _TEXT,
        "",
        "those installed",
        "The frameworks that a [wheel is prebuilt](packaging.md#what-is-prebuilt) for.",
    ),
    "OPKILN_PREBUILD": Variable(
        _TEXT,
        "",
        "what can be built",
        "`all`, `none`, or names: the extensions that a wheel must have prebuilt.",
    ),
    "OPKILN_TARGET": Variable(
        _TEXT,
        None,
        "this machine",
        "The [platform of a wheel](packaging.md#wheels-for-other-platforms): `linux_x86_64`, `linux_aarch64`, "
        "`win_amd64` or `macosx_11_0_arm64`.",
    ),
}
