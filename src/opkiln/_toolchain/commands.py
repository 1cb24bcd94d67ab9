"""The compiler commands that the environment asks for. Nothing here starts a process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln._base.errors import UnavailableError
from opkiln._base.namedtuple import NamedTuple
from opkiln._base.settings import read, read_words
from opkiln._platform import find_program, why_not_building

if TYPE_CHECKING:
    from opkiln._platform.cross import Platform

VARIABLES = {"c": "CC", "c++": "CXX"}
FLAG_VARIABLES = ("CPPFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS")
SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH")
OTHER_VARIABLES = (
    "CCACHE_CC", "CCACHE_COMPILER", "CCC_OVERRIDE_OPTIONS", "CLANG_NO_DEFAULT_CONFIG", "GCC_EXEC_PREFIX",
    "GNUTARGET", "LDEMULATION", "LD_RUN_PATH", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS",
    "SOURCE_DATE_EPOCH",
)  # fmt: skip
USUAL = {"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")}
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")


class Command(NamedTuple):
    variable: str
    launcher: tuple[str, ...]
    """Passes the compile on unchanged, so it is no part of any key."""
    asked: str | None
    program: str | None
    arguments: tuple[str, ...]
    obstacle: str | None = None
    """Why it cannot be used, if that takes more explaining than that it is missing."""

    def require(self) -> list[str]:
        """Returns the compiler and its arguments, without the launcher. Raises if it cannot be used."""
        if self.obstacle:
            raise UnavailableError(self.obstacle)
        if self.program is None and self.asked:
            raise UnavailableError(
                f"the compiler {self.asked!r}, named by {self.variable}, was not found or cannot be run. "
                f"Install it, or correct or unset {self.variable}."
            )
        if self.program is None:
            language, package = ("C", "gcc") if self.variable == "CC" else ("C++", "g++")
            raise UnavailableError(
                f"no {language} compiler is on the PATH. Install one (apt install {package}, "
                f"dnf install gcc-c++, conda install cxx-compiler), or set {self.variable} to one."
            )
        return [self.program, *self.arguments]


def command_for(language: str, platform: Platform | None = None) -> Command:
    """Returns the compiler for this machine, or for another platform."""
    variable = VARIABLES[language]
    if obstacle := why_not_building():
        return Command(variable, (), None, None, (), obstacle)
    if platform:
        from opkiln._platform.cross import find_zig

        obstacle = f"building for {platform.tag} needs zig. Install opkiln's `cross` extra."
        zig = find_zig()
        return Command(variable, (), None, zig, platform.arguments(language), None if zig else obstacle)
    launcher, words = words_of(variable)
    found = (find_program(name) for name in words[:1] or USUAL[language])
    return Command(
        variable, launcher, words[0] if words else None, next(filter(None, found), None), tuple(words[1:])
    )


def words_of(variable: str) -> tuple[tuple[str, ...], list[str]]:
    """Returns the launcher, and the compiler with its arguments, that an environment variable names."""
    whole = os.environ.get(variable, "")
    # A path with spaces in it is seldom quoted.
    words = [whole] if "/" in whole and os.path.isfile(whole) else read_words(variable)
    return split_launcher(words)


def split_launcher(command: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    launcher, words = [], list(command)
    while len(words) > 1 and os.path.basename(words[0]) in _LAUNCHERS:
        launcher.append(words.pop(0))
    return tuple(read("OPKILN_LAUNCHER")) or tuple(launcher), words


def child_environment(cwd: str, scratch: str) -> dict[str, str]:
    environment = dict(os.environ)
    for variable in (
        "DEPENDENCIES_OUTPUT",
        "SUNPRO_DEPENDENCIES",
        "LANGUAGE",
        "GCC_COLORS",
        "OPKILN_SIGNING_KEY",
    ):
        environment.pop(variable, None)
    if "asan" in environment.get(
        "LD_PRELOAD", ""
    ):  # it is for the program, and would slow or break a compiler
        del environment["LD_PRELOAD"]
    # sccache starts a server that outlives the build and its scratch folder.
    if not any(
        "sccache" in os.environ.get(name, "") for name in ("OPKILN_LAUNCHER", "CUDACXX", *VARIABLES.values())
    ):
        environment["TMPDIR"] = scratch
    return environment | {
        "LC_ALL": "C",  # its messages are parsed
        "PWD": cwd,
        "ZIG_LOCAL_CACHE_DIR": f"{scratch}/zig",  # it would miss a shadowing header too
        # Direct mode misses a new header that shadows an old one.
        "CCACHE_NODIRECT": "1",
        "SCCACHE_DIRECT": "false",
    }
