"""What a gcc or clang command line says about files and folders."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

INCLUDE_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
FOLDER_OPTIONS = (*INCLUDE_OPTIONS, "-L")
FORCED_INCLUDE_OPTIONS = ("-include", "-imacros")
_NAMES_NO_INPUT = ("-D", "-U", "-MF", "-Wl,-Map", "-Wl,--Map", "-Wl,--dependency-file", "-Wl,-soname")


def split_options(flags: Iterable[str], options: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`-Ix` and `-I x` alike give ("-I", "x"). Any other flag gives ("", flag)."""
    remaining = iter(flags)
    for flag in remaining:
        option = next((option for option in options if flag.startswith(option)), "")
        option = "" if flag.startswith(("-include-", "-isystem-")) else option  # other options altogether
        yield option, flag[len(option) :] or (next(remaining, "") if option else "")


def values_of(flags: Iterable[str], options: Sequence[str]) -> list[str]:
    return [value for option, value in split_options(flags, options) if option]


def with_paths_mapped(flags: Iterable[str], mapping: Callable[[str], str]) -> list[str]:
    """Maps paths that say where to look. One that is built into the binary, such as a run path, stays."""
    options = (*FOLDER_OPTIONS, *FORCED_INCLUDE_OPTIONS, "-Xlinker")
    words = []
    for option, value in split_options(flags, options):
        if option == "-Xlinker":
            words += [option, value]
        elif option:
            words += [option, mapping(value)]
        else:
            words.append(value if value.startswith("-") else mapping(value))
    return words


def named_files(flags: Iterable[str], cwd: str) -> list[str]:
    """Response files, version scripts, plugins, profiles: inputs that no dependency file lists."""
    files: list[str] = []
    pending = list(flags)
    while pending:
        flag = pending.pop()
        if flag.startswith(_NAMES_NO_INPUT):
            continue
        for piece in {flag, flag.partition("=")[2], *re.split("[,=]", flag)}:
            path = os.path.join(cwd, piece.removeprefix("@").removeprefix("-T"))
            if path not in files and os.path.isfile(path):
                files.append(path)
                if piece.startswith("@"):
                    pending += words_in_response_file(path)
    return files


def words_in_response_file(path: str) -> list[str]:
    """Quotes and backslashes keep a word together, as gcc has it."""
    import shlex

    with open(path, "rb") as file:
        text = os.fsdecode(file.read())
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escapedquotes = True, "", lexer.quotes
    try:
        return list(lexer)
    except ValueError:  # gcc lets the end of the file close a quote
        return text.split()


def mentions_native_cpu(flags: Iterable[str]) -> bool:
    # A response file may hide the flag.
    return any(flag.startswith("@") or (flag.startswith("-") and "=native" in flag) for flag in flags)


def without_dependency_output(flags: Iterable[str]) -> list[str]:
    """opkiln asks for its own list of headers, which a user's -MMD would cut short."""
    kept = (value for option, value in split_options(flags, ("-MF", "-MT", "-MQ")) if not option)
    return [flag for flag in kept if flag not in ("-MD", "-MMD", "-MP") and not flag.startswith("-Wp,-M")]


def as_system(folders: Iterable[str]) -> list[str]:
    return [word for folder in folders for word in ("-isystem", folder)]
