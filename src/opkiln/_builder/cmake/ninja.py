"""Reads and amends the files that CMake and ninja keep in a build tree."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_STATEMENT = re.compile(r"(?m)^build ((?:\$.|[^$:\n])+): (\S+)(.*)\n((?:  .*\n)*)")
_NAME = re.compile(r"(?:\$.|[^$ ])+")
_PARTIAL_DEPENDENCIES = re.compile(
    rb" (?:-Xcompiler[ =])?(?:-MMD|-Wp,-M?MD,\S+|--write-user-dependencies)(?=\s)"
)


class Step(NamedTuple):
    """One build statement. Its paths are absolute."""

    outputs: list[str]
    rule: str
    inputs: list[str]
    after: list[str]
    """These are made first, but a change in them does not run the step."""
    variables: dict[str, str]

    @property
    def compiles(self) -> bool:
        return "_COMPILER__" in self.rule

    def words(self, *names: str) -> list[str]:
        """Returns the shell's words in these variables."""
        text = " ".join(self.variables.get(name, "") for name in names)
        try:
            return shlex.split(text)
        except ValueError:
            return text.split()


def steps_for(tree: str, cmake_target: str) -> list[Step]:
    """Returns every step that the target needs."""

    def paths(text: str) -> list[str]:
        names = _NAME.findall(text.replace("${cmake_ninja_workdir}", ""))
        return [os.path.join(tree, _unescaped(name)) for name in names if name != "|"]

    makers: dict[str, Step] = {}
    for outputs, rule, needs, block in _STATEMENT.findall(
        os.fsdecode(Path(tree, "build.ninja").read_bytes())
    ):
        inputs, _, after = needs.partition(" || ")
        variables = {name: _unescaped(text) for name, text in re.findall(r"(?m)^  (\w+) = (.*)", block)}
        step = Step(paths(outputs), rule, paths(inputs), paths(after), variables)
        makers |= dict.fromkeys(step.outputs, step)
    pending, steps = [os.path.join(tree, cmake_target)], {}
    for path in pending:
        if (maker := makers.get(path)) and maker.outputs[0] not in steps:
            steps[maker.outputs[0]] = maker
            pending += [*maker.inputs, *maker.after]
    return list(steps.values())


def parse_dependencies(tree: str, listing: str) -> dict[str, list[str]]:
    """Maps each output to what its tool read, from the output of `ninja -t deps`."""
    return {
        os.path.join(tree, name): [os.path.join(tree, line[4:]) for line in lines.splitlines()]
        for name, lines in re.findall(r"(?m)^(.*): #deps .*\n((?:    .*\n)+)", listing)
    }


def forget(tree: str, outputs: Collection[str]) -> None:
    """Makes ninja run their steps again, by taking them out of its log. No file of the user's is touched."""
    log = Path(tree, ".ninja_log")
    if outputs and log.exists():
        rows = [line.split(b"\t") for line in log.read_bytes().split(b"\n")]
        kept = (row for row in rows if len(row) < 5 or os.path.join(tree, os.fsdecode(row[3])) not in outputs)
        log.write_bytes(b"\n".join(map(b"\t".join, kept)))


def list_all_headers(tree: str) -> None:
    """Takes out a project's own -MMD, which would hide the headers in SYSTEM folders."""
    path = Path(tree, "build.ninja")
    text = path.read_bytes()
    whole = re.sub(rb"(?m)^  FLAGS =.*\n", lambda line: _PARTIAL_DEPENDENCIES.sub(b"", line[0]), text)
    if whole != text:
        path.write_bytes(whole)


def _unescaped(text: str) -> str:
    return re.sub(r"\$([$ :])", r"\1", text)
