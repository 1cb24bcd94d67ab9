"""What a gcc or clang command line says about files and folders."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

INCLUDE_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
FOLDER_OPTIONS = (*INCLUDE_OPTIONS, "-L")
FORCED_INCLUDE_OPTIONS = ("-include", "-imacros")
_PATH_OPTIONS = (*FOLDER_OPTIONS, *FORCED_INCLUDE_OPTIONS)
_TAKE_A_VALUE = (*_PATH_OPTIONS, "-D", "-U", "-l", "-o", "-x", "-Xlinker", "-Xcompiler", "-Xptxas", "-Xclang")
# A name with a flag in it, or a macro's value in which one follows, outside quotes.
_HOLDS_A_FLAG = (
    r"""-|[^=]*\s-|(?!\w+=-[A-Za-z-])[^"']*\s-"""
    r"""([DU][A-Z_\d]+\b|D\w+=|I[./\w]*/|Iinclude|O[0-3s]\b|std=|march=|fopenmp|Wall)"""
)
_DEPENDENCY_FLAGS = (
    "-MD", "-MMD", "-MP", "--write-dependencies", "--write-user-dependencies",
    "--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile",
)  # fmt: skip
_NAMES_NO_INPUT = ("-D", "-U", "-MF", "-Wl,-Map", "-Wl,--Map", "-Wl,--dependency-file", "-Wl,-soname")


def split_options(flags: Iterable[str], options: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields ("-I", "x") for `-Ix` and `-I x` alike, and ("", flag) for a flag that is none of `options`."""
    remaining = iter(flags)
    for flag in remaining:
        option = next((option for option in options if flag.startswith(option)), "")
        option = "" if flag.startswith(("-include-", "-isystem-")) else option  # other options altogether
        yield option, flag[len(option) :] or (next(remaining, "") if option else "")


def values_of(flags: Iterable[str], options: Sequence[str]) -> list[str]:
    return [value for option, value in split_options(flags, options) if option]


def forced_includes(flags: Iterable[str]) -> list[str]:
    """Returns the names that -include and -imacros give, in any spelling."""
    unwrapped = (
        re.sub(r"^--(?:pre-)?(include|imacros)(=|$)", r"-\1", piece)
        for flag in flags
        for piece in (flag.split(",")[1:] if flag.startswith("-Wp,") else [flag])
        if piece not in ("-Xpreprocessor", "-Xclang")
    )
    return values_of(unwrapped, FORCED_INCLUDE_OPTIONS)


def without_forced(flags: Sequence[str], headers: Collection[str]) -> list[str]:
    dropped = {
        index + offset
        for index, pair in enumerate(itertools.pairwise(flags))
        if pair[0] == "-include" and pair[1] in headers
        for offset in (0, 1)
    }
    return [flag for index, flag in enumerate(flags) if index not in dropped]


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
    """Returns the files that flags name and no depfile lists: response files, version scripts, plugins, profiles."""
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
    """Returns a response file's words. Quotes and backslashes keep a word together, as in gcc."""
    import shlex

    with open(path, "rb") as file:
        text = os.fsdecode(file.read())
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escapedquotes = True, "", lexer.quotes
    try:
        return list(lexer)
    except ValueError:  # gcc lets the end of the file close a quote
        return text.split()


def with_responses(flags: Iterable[str], cwd: str, reading: tuple[str, ...] = ()) -> list[str]:
    """Returns the flags with each `@file` replaced by the words in it."""
    words = []
    for flag in flags:
        if (
            flag.startswith("@")
            and flag not in reading
            and os.access(path := os.path.join(cwd, flag[1:]), os.R_OK)
            and os.path.isfile(path)
        ):
            words += with_responses(words_in_response_file(path), cwd, (*reading, flag))
        else:
            words.append(flag)
    return words


def as_linker_gets(flags: Iterable[str], cwd: str) -> list[str]:
    """Returns the flags with the linker's unwrapped, and with folders and libraries in their short spelling."""
    unwrapped = (
        piece
        for flag in with_responses(flags, cwd)
        for piece in (flag.split(",")[1:] if flag.startswith("-Wl,") else [flag])
        if piece != "-Xlinker"
    )
    return [
        re.sub(r"^--library(=|$)", "-l", re.sub(r"^--library-(path|directory)(=|$)", "-L", word))
        for word in with_responses(unwrapped, cwd)
    ]


def why_swallowed(flags: Sequence[str], cwd: str) -> str | None:
    """Says how a flag would be taken for the value of another, if one would."""
    if flags and flags[-1] in _TAKE_A_VALUE and not (len(flags) > 1 and flags[-2].startswith("-X")):
        return f"ends with {flags[-1]!r}, which lacks its value. Add that as the next item."
    own = (flag for before, flag in zip(("", *flags), flags, strict=False) if not before.startswith("-X"))
    for option, value in split_options(own, (*_PATH_OPTIONS, "-D", "-U", "-l")):
        if option in _PATH_OPTIONS:
            is_mistaken: object = re.search(r"^\s|^-.|\s-", value) and not os.path.exists(
                os.path.join(cwd, value)
            )
        else:
            is_mistaken = option in ("-D", "-U", "-l") and re.match(_HOLDS_A_FLAG, value)
        if is_mistaken:
            return f"gives {option} the value {value!r}. Make each argument an item of its own."
    return None


def mentions_native_cpu(flags: Iterable[str]) -> bool:
    # A response file may hide the flag.
    return any(flag.startswith("@") or (flag.startswith("-") and "=native" in flag) for flag in flags)


def without_dependency_output(flags: Iterable[str]) -> list[str]:
    """Drops the flags that ask for a list of headers, since a user's -MMD would cut opkiln's own list short."""
    kept: list[str] = []
    remaining = iter(flags)
    for flag in remaining:
        if flag in ("-Xpreprocessor", "-Xclang", "-Xlinker"):  # the next flag is not the driver's
            kept += [flag, *itertools.islice(remaining, 1)]
        elif flag.startswith("-Wp,") and (rest := re.sub(r",-M(M?D|[FTQ]),[^,]*|,-MP", "", flag)) != flag:
            kept += [rest] if "," in rest else []
        elif flag in _DEPENDENCY_FLAGS or flag.startswith(("-MF", "-MT", "-MQ")):
            kept = kept[:-1] if kept[-1:] == ["-Xcompiler"] else kept
            if flag in ("-MF", "-MT", "-MQ"):
                next(remaining, None)
        else:
            kept.append(flag)
    return kept


def mentions_dependency_output(flags: Iterable[str]) -> bool:
    return any("-MMD" in flag or "-Wp,-M" in flag or flag in _DEPENDENCY_FLAGS[3:] for flag in flags)


def for_preprocessed(argv: Sequence[str], cwd: str) -> list[str]:
    """Returns a compile command without the flags that have done their work once the text is preprocessed."""
    spent = ("-D", "-U", *INCLUDE_OPTIONS, *FORCED_INCLUDE_OPTIONS, "-Xpreprocessor", "-Wp,")
    kept = []
    for option, value in split_options(with_responses(argv, cwd), (*spent, "-Xclang", "-Xassembler")):
        kept += [] if option in spent else [option, value] if option else [value]
    return kept


def as_system(folders: Iterable[str]) -> list[str]:
    return [word for folder in folders for word in ("-isystem", folder)]
