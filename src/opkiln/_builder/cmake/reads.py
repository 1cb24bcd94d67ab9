"""Notes what one step of a CMake build read, also where CMake was not told of it."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Sequence

from opkiln._builder import depfile
from opkiln._builder.cmake.ninja import Step
from opkiln._builder.context import BuildContext
from opkiln._cache.observe import Observer
from opkiln._cache.path_map import is_within_any
from opkiln._toolchain import flags

_FLAGS = ("FLAGS", "INCLUDES", "LANGUAGE_COMPILE_FLAGS", "LINK_FLAGS", "LINK_PATH", "LINK_LIBRARIES")
_COMMANDS = ("COMMAND", "PRE_LINK", "POST_BUILD")


class Reads:
    def __init__(self, context: BuildContext, tree: str) -> None:
        self._context, self._tree = context, tree
        # Most steps of a target have the same flags.
        self._unfolded = functools.cache(self._unfold)

    def beforehand(self, step: Step) -> list[str]:
        """Returns the files that its statement and its flags name."""
        named = self._unfolded(tuple(step.words(*_FLAGS)))[0]
        return [*filter(os.path.isfile, step.inputs), *named]

    def note(self, step: Step, listed: Sequence[str], seen: Observer) -> None:
        """Notes in `seen` what a step read. `listed` is what ninja has kept of the step's dependency file."""
        context, words = self._context, self._unfolded(tuple(step.words(*_FLAGS)))[1]
        seen.read(self.beforehand(step))
        if step.compiles and listed:
            search = self._folders(words, flags.INCLUDE_OPTIONS)
            search += [folder for compiler in context.compilers.values() for folder in compiler.include_dirs]
            defines = flags.values_of([*words, *step.words("DEFINES")], ["-D"])
            seen.compiled(listed[0], listed[1:], search, self._tree, defines)
        elif "_LINKER__" in step.rule:
            self._note_libraries(words, seen)
        elif os.path.isfile(own := os.path.join(self._tree, step.variables.get("depfile", ""))):
            seen.read(filter(os.path.isfile, depfile.read_depfile(own, self._tree)))
        if not step.compiles:
            seen.read(filter(os.path.isfile, listed))
        command = step.words(*_COMMANDS)
        folders = [folder for word, folder in itertools.pairwise(command) if word == "cd"]
        named = files_in_command(context, command, folders or [self._tree])
        note_unless_written([path for path in named if path not in step.outputs], seen)

    def _note_libraries(self, words: Sequence[str], seen: Observer) -> None:
        folders = self._folders(words, ["-L"])
        folders += [
            folder for compiler in self._context.compilers.values() for folder in compiler.library_dirs
        ]
        for library in dict.fromkeys(flags.values_of(words, ["-l"])):
            names = [library[1:]] if library.startswith(":") else [f"lib{library}.so", f"lib{library}.a"]
            seen.sought(folders, names)
            # Other flags decide between the two kinds, so the first of each counts.
            for name in names:
                found = filter(os.path.isfile, (os.path.join(folder, name) for folder in folders))
                seen.read(itertools.islice(found, 1))

    def _folders(self, words: Sequence[str], options: Sequence[str]) -> list[str]:
        return [os.path.join(self._tree, folder) for folder in flags.values_of(words, options)]

    def _unfold(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns the files that flags name, and the flags with response files and -Wl lists spelled out."""
        return flags.named_files(words, self._tree), flags.as_linker_gets(words, self._tree)


def files_in_command(context: BuildContext, words: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Returns the user's files among a command's words. Installed programs and devices are none."""
    own = tuple(f"<{label}>" for label in context.target.own_folders())
    named = (
        path
        for folder in folders
        for path in flags.named_files([word.removeprefix("-D").lstrip("<") for word in words], folder)
    )
    return [
        path
        for path in filter(context.is_own, named)
        if not is_within_any(path, ["/proc", "/sys", "/dev"])
        and (not os.access(path, os.X_OK) or context.target.paths.to_placeholder(path).startswith(own))
    ]


def note_unless_written(paths: Iterable[str], seen: Observer) -> None:
    """Notes `paths` as read, but for those that changed meanwhile: a command's words do not mark its outputs."""
    for path in paths:
        trial = seen.sibling()
        trial.read([path])
        if not trial.unsettled:
            seen.read([path])
