"""Compiles a .cu file for the CPU: it is preprocessed, rewritten as C++, and compiled."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from opkiln import _emulator
from opkiln._builder import depfile
from opkiln._builder.context import BuildContext
from opkiln._builder.runner import Outcome
from opkiln._builder.shortcuts import Product, Task
from opkiln._emulator.rewrite import Rewritten, rewrite

# The emulator's runtime has the functions that this instrumentation calls.
_WATCH_MEMORY = {
    "gcc": ["-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "-Wno-tsan"],
    "clang": [
        "-fsanitize=thread",
        "-mllvm",
        "-tsan-distinguish-volatile=1",
        "-mllvm",
        "-tsan-instrument-read-before-write=1",
    ],
}
_WATCH_OPERATIONS = ("shift-exponent", "integer-divide-by-zero", "alignment", "null")
_MISSING = re.compile(r"(?m)(error: )(?:(\S+): No such file or directory|'(\S+)' file not found)$")
_TOOLKITS = re.compile(r"cu[a-z]|nv|mma\.h|nccl|npp|thrust/|cooperative_groups/")


def compile_emulated(context: BuildContext, task: Task) -> Product:
    folder = context.folder()
    text_file, rule, output = (os.path.join(folder, name) for name in ("unit.ii", "unit.d", "unit.o"))

    def preprocess(more: Sequence[str]) -> Outcome:
        return context.run(
            [*task.argv, *more, "-x", "c++", "-E", task.source, *depfile.flags(rule), "-o", text_file]
        )

    with context.slots(1):
        if (outcome := preprocess([_emulator.ARCHITECTURE])).status:
            return Product(outcome._replace(output=_MISSING.sub(_explain_missing, outcome.output)))
        for_device, for_host, headers = _read(text_file), None, depfile.read_depfile(rule, context.root)
        if any(
            b"__CUDA_ARCH__" in Path(context.root, path).read_bytes()
            for path in headers
            if context.is_own(path)
        ):
            if (outcome := preprocess([])).status:
                return Product(outcome)
            for_host, headers = (
                _read(text_file),
                [*dict.fromkeys([*headers, *depfile.read_depfile(rule, context.root)])],
            )
        rewritten = rewrite(for_device, for_host)
        Path(text_file).write_text(rewritten.text, encoding="utf-8", errors="surrogateescape")
        more = _watching(context, rewritten)
        outcome = context.run(
            [*task.argv, *more, "-w", "-x", "c++-cpp-output", "-c", text_file, "-o", output]
        )
    return Product(outcome) if outcome.status else Product(outcome, [output], headers)


def _watching(context: BuildContext, rewritten: Rewritten) -> list[str]:
    """Returns the flags by which the runtime sees what a kernel does. The real sanitizers have their own handlers."""
    target, checks, flags = context.target, ["float-cast-overflow"], []
    if not target.sanitizes:
        checks += [*_WATCH_OPERATIONS, *["bounds"] * target.debugs]
        flags += _WATCH_MEMORY[context.compilers["cuda"].family] * (rewritten.has_volatile or target.debugs)
    # Lanes are told apart by their return addresses, which an optimiser would merge or copy.
    flags += ["-O0"] * rewritten.asks_for_active_lanes
    return [*flags, *(f"-fsanitize{how}={','.join(checks)}" for how in ("", "-recover"))]


def _read(path: str) -> str:
    return Path(path).read_text(encoding="utf-8", errors="surrogateescape")


def _explain_missing(match: re.Match[str]) -> str:
    name = match[2] or match[3]
    advice = "Run it on a GPU, or give it an alternative under #ifdef OPKILN_EMULATED"
    return f"{match[1]}<{name}> cannot be emulated. {advice}" if _TOOLKITS.match(name) else match[0]
