"""What CMake says of a configured project: its file API, and the trace of its scripts."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._base.errors import BuildError, did_you_mean

_LANGUAGES = {"C": "c", "CXX": "c++"}
_LOADABLE = ("SHARED_LIBRARY", "MODULE_LIBRARY")
_READING = re.compile(r"READ|STRINGS|MD5|SHA[\d_]+|SIZE|COPY_FILE")


class CMakeTarget(NamedTuple):
    kind: str
    artifact: str
    flag_groups: list[tuple[str, str]]
    """Language and flags, for each set of files that is compiled alike."""


class Call(NamedTuple):
    file: str
    command: str
    words: list[str]


class Asked(NamedTuple):
    """What the scripts asked of the machine. The file API leaves it out."""

    read: list[str]
    copied: list[str]
    """Files and folders."""
    tested: list[str]
    queries: list[tuple[str, str]]
    """Globs and environment variables."""
    commands: list[tuple[list[str], list[str]]]
    """The words of each command or trial compile, and the folders that its paths may start from."""
    written: list[str]
    """The names of the files that they generate."""


def ask(tree: str) -> None:
    query = Path(tree, ".cmake/api/v1/query")
    query.mkdir(parents=True, exist_ok=True)
    for kind in ("codemodel-v2", "cmakeFiles-v1"):
        (query / kind).touch()
    Path(tree, "CMakeCache.txt").unlink(missing_ok=True)


def targets_for(tree: str, name: str, extension: str) -> list[CMakeTarget]:
    """Returns the named CMake target first, then all that it depends on."""
    listed = _reply(tree, "codemodel-v2")["configurations"][0]["targets"]
    by_id = {cmake_target["id"]: cmake_target for cmake_target in listed}
    ids = [cmake_target["id"] for cmake_target in listed if cmake_target["name"] == name]
    if not ids:
        names = [cmake_target["name"] for cmake_target in listed]
        raise BuildError(
            f"extension {extension!r}: the CMake project has no target {name!r}.{did_you_mean(name, names)} "
            f"With these options it has: {', '.join(names) or 'none'}."
        )
    cmake_targets = []
    for identifier in ids:
        data = _read(tree, by_id[identifier]["jsonFile"])
        ids += [
            item["id"]
            for item in data.get("dependencies", ())
            if item["id"] not in ids and item["id"] in by_id
        ]
        groups = data.get("compileGroups", ())
        cmake_targets.append(
            CMakeTarget(
                data["type"],
                os.path.join(tree, data.get("artifacts", [{"path": ""}])[0]["path"]),
                [(_LANGUAGES.get(group["language"], ""), _flags_of(group)) for group in groups],
            )
        )
    if cmake_targets[0].kind not in _LOADABLE:
        raise BuildError(
            f"extension {extension!r}: the CMake target {name!r} is a {cmake_targets[0].kind}, which cannot be loaded. "
            "Declare it with add_library(... SHARED) or MODULE."
        )
    return cmake_targets


def configure_inputs(tree: str) -> list[str]:
    """Returns the scripts and templates that configuring read, without CMake's own."""
    data = _reply(tree, "cmakeFiles-v1")
    inputs = (item for item in data["inputs"] if not item.get("isCMake") and not item.get("isGenerated"))
    return list(dict.fromkeys(os.path.join(data["paths"]["source"], item["path"]) for item in inputs))


def what_scripts_asked(calls: Sequence[Call], scripts: Sequence[str]) -> Asked:
    read, copied, tested, queries, commands = [], [], [], [], []
    for script in scripts:
        text = Path(script).read_text(encoding="utf-8", errors="replace")
        queries += [("variable", name) for name in re.findall(r"\bENV\{(\w+)\}", text)]
    # A relative path starts at the folder being configured, which for an included script is not its own.
    folders = [os.path.dirname(script) for script in scripts if script.endswith("/CMakeLists.txt")]
    own = [call for call in calls if call.file in scripts]
    for file, command, words in own:
        starts = [os.path.dirname(file)] if file.endswith("/CMakeLists.txt") else folders
        mode = words[0] if words else ""
        if command == "file" and _READING.fullmatch(mode):
            read += _paths(starts, words[1:2])
        elif command == "file" and mode in ("COPY", "INSTALL") and "DESTINATION" in words:
            copied += _paths(starts, words[1 : words.index("DESTINATION")])
        elif command == "file" and mode in ("GLOB", "GLOB_RECURSE"):
            for pattern in _paths(starts, _patterns(words[2:])):
                folder, name = os.path.split(pattern)
                queries.append(("glob", pattern if mode == "GLOB" else f"{folder}/**/{name}"))
        elif command == "file" and mode in ("GENERATE", "ARCHIVE_EXTRACT"):
            read += _paths(starts, _after("INPUT", words))
        elif command in ("execute_process", "try_compile", "try_run"):
            commands.append((words, [*starts, *_paths(starts, _after("WORKING_DIRECTORY", words))]))
        elif command == "aux_source_directory":
            queries += [("glob", f"{folder}/*.c*") for folder in _paths(starts, words[:1])]
        elif command in ("if", "elseif"):
            tested += _after("EXISTS", words)
        elif command == "include" and "OPTIONAL" in words:
            tested += _paths(starts, words[:1])
    written = sorted({name for call in own for name in _written_by(call)})
    return Asked(read, copied, list(filter(os.path.isabs, tested)), queries, commands, written)


def _written_by(call: Call) -> list[str]:
    _, command, words = call
    if command == "configure_file" or (command == "file" and words[:1] in (["WRITE"], ["TOUCH"])):
        return words[1:2]
    if command == "file" and words[:1] in (["COPY"], ["COPY_FILE"], ["INSTALL"], ["CREATE_LINK"]):
        return words[1:]
    return _after("OUTPUT", words) if command in ("file", "add_custom_command") else []


def _after(keyword: str, words: Sequence[str]) -> list[str]:
    return [word for before, word in itertools.pairwise(words) if before == keyword]


def _paths(starts: Sequence[str], names: Sequence[str]) -> list[str]:
    return [os.path.normpath(os.path.join(start, name)) for start in starts for name in names]


def _patterns(words: Sequence[str]) -> list[str]:
    takes_value, remaining, patterns = ("LIST_DIRECTORIES", "RELATIVE"), iter(words), []
    for word in remaining:
        if word in takes_value:
            next(remaining, None)
        elif word not in ("CONFIGURE_DEPENDS", "FOLLOW_SYMLINKS"):
            patterns.append(word)
    return patterns


def read_trace(trace: str) -> list[Call]:
    calls = []
    with (
        contextlib.suppress(FileNotFoundError),
        open(trace, encoding="utf-8", errors="surrogateescape") as lines,
    ):
        for line in lines:
            with contextlib.suppress(ValueError, KeyError):
                call = json.loads(line)
                words = [word for argument in call["args"] for word in argument.split(";") if word]
                calls.append(Call(call["file"], call["cmd"].lower(), words))
    return calls


def _flags_of(group: dict[str, Any]) -> str:
    return " ".join(fragment["fragment"] for fragment in group.get("compileCommandFragments", ()))


def _reply(tree: str, kind: str) -> Any:
    index = max(Path(tree, ".cmake/api/v1/reply").glob("index-*.json"))
    return _read(tree, _read(tree, index.name)["reply"][kind]["jsonFile"])


def _read(tree: str, name: str) -> Any:
    return json.loads(Path(tree, ".cmake/api/v1/reply", name).read_bytes())
