"""The flags and reports of GNU-style linkers, as a compiler's driver passes them on."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence

from opkiln._platform.linux.elf import ElfFile

TRACE = "-Wl,--trace"
VERBOSE = "-Wl,--verbose"
"""GNU's linkers then also tell what they sought in vain, and the scripts that they included."""
OWN_FUNCTIONS_FIRST = "-Wl,-Bsymbolic-functions"
OWN_FOLDER = "$ORIGIN"
NO_EXECUTABLE_STACK = "-Wl,-z,noexecstack"
"""Assembly asks for an executable stack unless it says otherwise, and glibc 2.41 refuses to load that."""
_BLANK = "0" * 20
# A library, or a flag that says how the libraries after it are linked.
_ABOUT_LIBRARIES = re.compile(
    r"(^|[,\s])(-l|--library=|-B(static|dynamic)|--(push|pop)-state|--(no-)?(as-needed|whole-archive)|--(start|end)-group)"
    r"|^(-Wl,|-Xlinker )?[^-].*\.(a|so[.\d]*)$"
)


def library_flags(name: str) -> list[str]:
    """Returns flags that give a blank soname, and make the library's own symbols win, as over libc's `step`."""
    return ["-Wl,-Bsymbolic", f"-Wl,-soname,libopkiln-{name}-{_BLANK}.so"]


def fill_in_name(path: str, digest: str) -> None:
    """Puts `digest` into the soname. Dependants ask for a library by it, so two builds must never share one."""
    with ElfFile(path) as library:
        if (name := library.soname() or "").endswith(blank := f"{_BLANK}.so"):
            library.rename({name: f"{name.removesuffix(blank)}{digest[: len(_BLANK)]}.so"})


def run_path(folder: str) -> list[str]:
    return ["-Xlinker", "-rpath", "-Xlinker", folder]


def linked(libraries: Sequence[str], always: bool) -> list[str]:
    """Returns the flags that link `libraries`. `always` keeps a library even if no symbol is found there."""
    return [f"-Wl,--push-state,--{'no-' * always}as-needed", *libraries, "-Wl,--pop-state"]


def split_libraries(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the flags that are about libraries, and the others."""
    libraries: list[str] = []
    others: list[str] = []
    remaining = iter(words)
    for word in remaining:
        group = [word, next(remaining, "")] if word in ("-Xlinker", "-l", "-L") else [word]
        if len(word) > 2 and word.startswith(("-l", "-L")):
            group = [word[:2], word[2:]]
        (libraries if _ABOUT_LIBRARIES.search(" ".join(group)) else others).extend(group)
    return libraries, others


def files_read(output: str, cwd: str) -> list[str]:
    """Returns the files in the output of `--trace`, which every linker has.

    A line of it is a path, `archive(member)`, `(archive)member` or `-lx (path)`.
    """
    found = []
    for line in dict.fromkeys(output.splitlines()):
        line = line.removeprefix("trace: ")  # noqa: PLW2901
        spellings = (line, line.rpartition("(")[0], line.partition("(")[2].rpartition(")")[0])
        paths = (os.path.join(cwd, spelling.removeprefix("./")) for spelling in spellings if spelling)
        found += [path for path in paths if os.path.isfile(path)][:1]
    return list(dict.fromkeys(found))


def scripts_and_misses(output: str) -> tuple[list[str], list[str]]:
    """Returns the scripts that a verbose linker included, and the files that it sought in vain."""
    misses = re.findall(r"(?m)[Aa]ttempt to open (.*) failed$", output)
    return re.findall(r"(?m)^opened script file (.*)$", output), list(dict.fromkeys(misses))


def file_names(library: str) -> Collection[str]:
    """Returns the files that the value of a -l may stand for."""
    return [library[1:]] if library.startswith(":") else [f"lib{library}.so", f"lib{library}.a"]
