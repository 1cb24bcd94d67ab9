"""Remedies for the ways in which a CMake project and its declaration disagree."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from opkiln._builder.cmake.model import Call

CUDA_REMEDY = (
    'Declare it with cuda="required", or with cuda="optional" if the project tests OPKILN_WITH_CUDA.'
)
# CMake or its tools read these, or they are also keywords of its language.
_NOT_MEANT = re.compile(
    r"PATH|HOME|USER|HOST(NAME)?|NAME|LANG(UAGE)?|SHELL|TERM|PWD|TMPDIR|VERSION|VERBOSE|DEBUG"
    r"|CC|CXX|(C|CXX|CPP|LD|CUDA)FLAGS"
    r"|CUDA(CXX|HOSTCXX|ARCHS)|(LD_)?LIBRARY_PATH|PKG_CONFIG.*|OPKILN_.*|.{1,2}"
    r"|CMAKE_(PREFIX_PATH|(INCLUDE|LIBRARY|PROGRAM)_PATH|TOOLCHAIN_FILE|GENERATOR.*|BUILD_PARALLEL_LEVEL)"
)


def enables_cuda(calls: Sequence[Call]) -> bool:
    return any(
        "CUDA" in (call.words if call.command == "enable_language" else call.words[1:])
        for call in calls
        if call.command in ("project", "enable_language")
    )


def exported_in_vain(output: str, calls: Sequence[Call], own: Collection[str], given: Collection[str]) -> str:
    """Returns a line on the exported variables that the error or the `own` scripts use as CMake's, if any."""
    texts = {}
    for file in {call.file for call in calls}:
        with contextlib.suppress(OSError):
            texts[file] = re.sub(r"(?m)^\s*#.*", "", Path(file).read_text(encoding="utf-8", errors="replace"))
    errors = re.findall(r"(?m)^CMake Error.*\n(?:(?: .*)?\n)*", output)
    used = {*re.findall(r"\w+", " ".join([*errors, *(texts[file] for file in texts if file in own)]))}
    read = {name for text in texts.values() for name in re.findall(r"\bENV[{\s]+(\w+)", text)}
    for call in calls:
        read.update(call.words[index + 1] for index, word in enumerate(call.words[:-1]) if word == "ENV")
        if call.command == "find_package" and call.words:
            read |= {f"{call.words[0]}_DIR", f"{call.words[0]}_ROOT"}
    names = sorted(
        name for name in used & os.environ.keys() - read - {*given} if not _NOT_MEANT.fullmatch(name)
    )
    if not names:
        return ""
    options = ", ".join(f'"{name}": os.environ["{name}"]' for name in names)
    return (
        f"\nThe environment has {', '.join(names)}, but CMake does not take its variables from there. "
        f'Give that in cmake\'s "options": {{{options}}}.'
    )
