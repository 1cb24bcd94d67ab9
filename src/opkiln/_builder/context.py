"""What the steps of one build share."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opkiln._base.errors import BuildError
from opkiln._builder import diagnostics, plan
from opkiln._builder.requirements import require_tools
from opkiln._builder.runner import Outcome, Runner, SharedSlots, compile_count
from opkiln._builder.scan import Scanner
from opkiln._cache import digest
from opkiln._cache.observe import Observer, no_inputs
from opkiln._cache.path_map import is_within_any
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, add_artifact, work_folder
from opkiln._cache.store import ARTIFACT_KINDS, Store
from opkiln._formats import Inputs
from opkiln._gpu.protocols import Selection, Toolkit
from opkiln._target import Target
from opkiln._toolchain import flags
from opkiln._toolchain.commands import Command, child_environment
from opkiln._toolchain.compiler import Compiler, probe

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/bin/../lib", "/usr/bin/../lib64")


@contextlib.contextmanager
def open_context(target: Target, store: Store, force: bool = False) -> Iterator[BuildContext]:
    require_tools(target)
    with work_folder(store) as work, Runner(target.settings.verbose) as runner:
        try:
            yield BuildContext(target, store, work, runner, force)
        except BuildError:
            os.stat(work)  # if the cache was deleted under the compiler, that is the error
            raise


class BuildContext:
    """The probed compilers, their flags, and a folder to work in. No step changes its attributes."""

    def __init__(self, target: Target, store: Store, work: str, runner: Runner, force: bool) -> None:
        self.target, self.store, self.work, self.runner, self.force = target, store, work, runner, force
        self._pins: list[Pin] = []
        self._folder_numbers = itertools.count()
        self.root = target.request.root
        self.environment = child_environment(self.root, work) | (
            {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"} if force else {}
        )
        self.slots = target.settings.shared_slots or SharedSlots(
            lambda: compile_count(target.settings, target.framework.compile_memory, bool(target.gpu))
        )
        self.scanner = scanner_for(target)
        self.toolkit = self._probe_toolkit(target.gpu) if target.gpu else None
        headers = plan.generated_headers(target, self.toolkit)
        links = self.toolkit.unlinked_libraries if self.toolkit else None
        self.plan = plan.Plan(
            target,
            self.keep_texts(headers) if headers else None,
            self.toolkit,
            self._keep_links(links) if links else None,
        )
        self.flags = {language: self.plan.compile_flags(language) for language in target.commands}
        self.compilers = {
            language: self._probe(language, self.flags[language])
            for language in target.commands
            if language != "cuda"
        }
        if target.emulates:
            self.compilers["cuda"] = self._probe("c++", self.flags["cuda"])
        elif self.toolkit:
            self.compilers["cuda"] = self.toolkit.compiler(
                self.compilers["c++"],
                self.flags["cuda"],
                may_replace_cxx=not target.commands["c++"].asked,
                probe=lambda command: self._probe("c++", [], command),
            )

        # Their files are not tracked, since the key stands for them.
        self.fixed = [
            *filter(None, [target.framework.folder]),
            *plan.fixed_include_dirs(target),
            *map(store.path, (*ARTIFACT_KINDS, "trees", "tmp")),
            _PACKAGE,
        ]
        self.fixed += [os.path.dirname(dependency.library.path) for dependency in target.dependencies]
        self.system = self._system_folders()

    def folder(self) -> str:
        """Makes and returns a new folder for one step."""
        os.mkdir(folder := f"{self.work}/{next(self._folder_numbers)}")
        return folder

    def keep_texts(self, texts: Mapping[str, str]) -> str:
        """Writes files into a folder of the store, where the file that an error names can still be opened."""
        paths = [Path(self.folder(), name) for name in texts]
        for path in paths:
            path.write_text(texts[path.name], encoding="utf-8", errors="surrogateescape")
        artifact = add_artifact(self.store, "texts", self.target.request.name, list(map(str, paths)))
        self._pins.append(artifact.pin)
        return self.store.path(artifact.name)

    def name_of(self, source: str) -> str:
        """Returns a name for a source that is the same wherever the project and the cache are."""
        return (
            self.target.paths.to_placeholder(source)
            if source in self.target.sources
            else os.path.basename(source)
        )

    def observer(self, expected: Iterable[str] = ()) -> Observer:
        return Observer(self.target.paths, self.fixed, self.system, expected)

    def is_own(self, path: str) -> bool:
        """Returns whether the user wrote this file."""
        path = os.path.join(self.root, path)
        if is_within_any(path, [self.store.path("texts")]):
            return True
        return not is_within_any(path, [*self.fixed, *self.system]) and os.path.isfile(path)

    def run(self, argv: Sequence[str], tuning: Sequence[str] = ()) -> Outcome:
        return self.runner.run_with_retry(argv, self.root, self.environment, self.target.request.name, tuning)

    def error(self, step: str, outcome: Outcome, verdicts: str = "") -> BuildError:
        return diagnostics.build_error(
            self.target.request.name,
            step,
            outcome,
            self.store,
            self.is_own,
            verdicts,
            vendor=self.target.vendor,
        )

    def programs_as_inputs(self, drivers: Mapping[str, str], tools: Mapping[str, str]) -> Inputs:
        to_placeholder = self.target.paths.to_placeholder
        inputs = no_inputs()
        inputs["drivers"] = [to_placeholder(name) for name in drivers]
        for name, path in {**drivers, **tools}.items():
            inputs["toolchain"]["files"][to_placeholder(name)] = list(self._digest_of_program(path))
        return inputs

    def compiler_identity(self, language: str) -> list[str]:
        compiler = self.compilers[language]
        programs = {**compiler.drivers, **compiler.tools}.values()
        arguments = self.target.with_placeholders(self.target.commands[language].arguments)
        return [
            compiler.version,
            *sorted({self._digest_of_program(path)[0] for path in programs}),
            *arguments,
        ]

    def _digest_of_program(self, path: str) -> tuple[str, int | None]:
        """Like `digest.of_file`, but once for all processes, since a toolkit's programs take a second to read."""
        settled = digest.settled_fingerprint(os.stat(path))
        if settled is not None and (known := self.store.read_note(digest.of_value([path, settled]))):
            return known, settled
        content, settled = digest.of_file(path)
        if settled is not None:
            self.store.write_note(digest.of_value([path, settled]), content)
        return content, settled

    def _keep_links(self, originals: Mapping[str, str]) -> str:
        """Returns a folder of the store with a symbolic link of each name."""

        def lay_out() -> str:
            folder = self.store.make_folder("trees", digest.of_value(originals))
            Path(folder, WORK_PIN).touch()
            self._pins.append(Pin(f"{folder}/{WORK_PIN}"))
            for name, original in originals.items():
                with contextlib.suppress(FileExistsError):
                    os.symlink(original, f"{folder}/{name}")
            return folder

        return self.store.retrying(lay_out)

    def _probe(self, language: str, words: Sequence[str], command: Command | None = None) -> Compiler:
        # Forced includes would make the probe as slow as a compile.
        kept = [
            value for option, value in flags.split_options(words, flags.FORCED_INCLUDE_OPTIONS) if not option
        ]
        return probe(command or self.target.commands[language], language, kept, self.root, self.environment)

    def _probe_toolkit(self, gpu: Selection) -> Toolkit:
        target = self.target
        paths = [
            self.root,
            self.work,
            *target.sources,
            *target.include_dirs,
            *plan.fixed_include_dirs(target),
        ]
        return gpu.toolkit(
            target.commands["c++"].require()[0], paths, self.environment, target.has_device_code()
        )

    def _system_folders(self) -> list[str]:
        searched = [
            path for found in self.compilers.values() for path in (*found.include_dirs, *found.library_dirs)
        ]
        own = tuple(f"<{label}>" for label in self.target.own_folders())
        folders = [
            folder for folder in searched if not self.target.paths.to_placeholder(folder).startswith(own)
        ]
        folders += _SYSTEM_LIBRARIES
        if self.toolkit:
            folders += self.toolkit.system_dirs
        return [folder for folder in dict.fromkeys(folders) if not is_within_any(self.root, [folder])]


def scanner_for(target: Target) -> Scanner:
    given: list[str] = []
    for language, command in target.commands.items():
        own = target.request.cudaflags if language == "cuda" else plan.Plan(target).own_flags(language)
        given += [*command.arguments, *own]
    words = flags.with_responses(given, target.request.root)
    folders = [*flags.values_of(words, flags.INCLUDE_OPTIONS), *target.search_variables.get("CPATH", ())]
    fixed = plan.fixed_include_dirs(target)
    paths = dict.fromkeys(map(target.request.path, folders))
    return Scanner([path for path in paths if not is_within_any(path, fixed) and path != "/usr/include"])
