"""Asks a compiler what it is, where it looks and which CPU it targets."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._base.errors import BuildError, UnavailableError
from opkiln._platform import cpu, find_program, processes
from opkiln._toolchain.commands import USUAL, Command

PROBE_SECONDS = 120


class Compiler(NamedTuple):
    launcher: tuple[str, ...]
    argv: tuple[str, ...]
    family: str
    version: str
    drivers: dict[str, str]
    """The command, and the real compiler behind a wrapper: by name with placeholders."""
    tools: dict[str, str]
    """The programs that the driver starts to compile."""
    tool_dirs: tuple[str, ...]
    include_dirs: tuple[str, ...]
    """Every folder that it would search with these flags, existing or not."""
    library_dirs: tuple[str, ...]
    macros: str
    cpu: tuple[str, ...]
    host_family: str
    """Its own family, or for a GPU compiler that of its host compiler."""
    omits_system_headers: bool
    """Whether a -MMD, in a response file or a wrapper, cuts its list of headers short."""

    def listing_flags(self, rule: str) -> list[str]:
        """Returns the flags that overrule a -MMD in a response file or a wrapper."""
        if not self.omits_system_headers:
            return []
        if self.family == "clang":
            return ["-Xclang", "-sys-header-deps"]
        return [word for flag in ("-MD", rule, "-MF", rule) for word in ("-Xpreprocessor", flag)]

    def tool(self, name: str) -> dict[str, str]:
        return _find_tool(name, self.tool_dirs)


def probe(
    command: Command, language: str, flags: Sequence[str], cwd: str, environment: Mapping[str, str]
) -> Compiler:
    """Preprocesses an empty file with these flags, and returns what the compiler tells of itself."""
    words = command.require()
    for launcher in command.launcher[:1]:
        if not find_program(launcher):
            raise UnavailableError(
                f"the launcher {launcher!r} was not found. "
                f"Install it, or take it out of OPKILN_LAUNCHER or {command.variable}."
            )
    argv = [*words, *flags, "-w", "-E", "-dM", "-v", "-MD", "-MF", os.devnull, "-x", language, os.devnull]
    macros, report = run_probe(argv, cwd, environment)
    names = set(re.findall(r"^#define (\w+)", macros, re.M))
    version = re.search(r'^#define __VERSION__ "(.*)"', macros, re.M)
    search = re.search(r'^#include "\.\.\." search starts here:\n(.*)^End of search', report, re.M | re.S)
    if "__GNUC__" not in names or not version or not search:
        raise UnavailableError(
            f"{words[0]} does not answer as gcc or clang would. Set {command.variable} to one of those."
        )
    folders = re.findall(r"^ (.*)$", search[1], re.M)
    folders += re.findall(r'^ignoring (?:nonexistent|duplicate) directory "(.*)"$', report, re.M)

    drivers = {f"<{command.variable}>": words[0]}
    for real in re.findall(r"^COLLECT_GCC=(.*)$", report, re.M):
        if real != words[0] and (path := find_program(real, skip=words[0])):
            drivers[f"<{command.variable}>/{real}" if "/" not in real else path] = path
            _note_lookup(drivers, command.variable, path, words[0])
    tool_dirs = _listed("COMPILER_PATH", report)
    tools = {path: path for path in re.findall(r'^ "?(/.*?)"? (?:-cc1|-E) ', report, re.M)}
    family = "clang" if "__clang__" in names else "gcc"
    if family == "gcc":
        tools |= _find_tool("as", tool_dirs)
    else:
        major = re.findall(r"^#define __clang_major__ (\d+)", macros, re.M)[0]
        for path in tools:
            _note_lookup(drivers, command.variable, path, words[0], f"clang-{major}", f"clang++-{major}")
    return Compiler(
        launcher=command.launcher,
        argv=tuple(words),
        family=family,
        host_family=family,
        version=version[1] if family == "clang" else f"gcc {version[1]}",
        drivers=drivers,
        tools=tools,
        tool_dirs=tool_dirs,
        include_dirs=tuple(dict.fromkeys(_absolute(folder, cwd) for folder in folders)),
        library_dirs=_listed("LIBRARY_PATH", report),
        macros=macros,
        cpu=tuple(cpu.features_in(names)),
        omits_system_headers=("-sys-header-deps" not in report if family == "clang" else " -MMD " in report),
    )


def run_probe(argv: Sequence[str], cwd: str, environment: Mapping[str, str]) -> tuple[str, str]:
    try:
        done = processes.capture(argv, PROBE_SECONDS, cwd, environment)
    except OSError as error:
        raise UnavailableError(f"cannot run {argv[0]}: {processes.why_not_started(error)}") from None
    except subprocess.TimeoutExpired:
        raise UnavailableError(
            f"{argv[0]} did not answer within {PROBE_SECONDS} s. Repair it, or choose another."
        ) from None
    output, report = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
    if done.returncode and processes.met_the_limit(report):
        raise UnavailableError(f"cannot run {argv[0]}: {processes.PROCESS_LIMIT}")
    if done.returncode:
        errors = [line for line in report.splitlines() if re.search(r"\b(error|fatal) *:", line)]
        raise BuildError(
            "\n".join(errors[:3] or report.splitlines()[-3:] or [f"exit status {done.returncode}"])
            + f"\nThe compiler fails on an empty file, so check it and its flags.\n  command: {shlex.join(argv)}"
        )
    return output, report


def _note_lookup(drivers: dict[str, str], variable: str, real: str, wrapper: str, *aliases: str) -> None:
    """Adds to `drivers` each name by which a wrapper may find the real compiler on the PATH, which can change."""
    if os.path.samefile(real, wrapper):
        return
    for name in dict.fromkeys(
        (os.path.basename(real), os.path.basename(wrapper), *aliases, *USUAL["c"], *USUAL["c++"])
    ):
        found = find_program(name, skip=wrapper)
        if found and os.path.samefile(found, real):
            drivers[f"<{variable}>/{name}"] = found


def _find_tool(name: str, tool_dirs: Sequence[str]) -> dict[str, str]:
    for folder in tool_dirs:
        if path := find_program(os.path.join(folder, name)):
            return {path: path}
    return {f"<PATH>/{name}": path} if (path := find_program(name)) else {}


def _listed(variable: str, report: str) -> tuple[str, ...]:
    lines = re.findall(rf"^{variable}=(.*)$", report, re.M)
    return tuple(dict.fromkeys(folder.rstrip("/") for line in lines for folder in line.split(":")))


def _absolute(folder: str, cwd: str) -> str:
    return cwd if folder == "." else os.path.join(cwd, folder.removeprefix("./")).rstrip("/") or "/"
