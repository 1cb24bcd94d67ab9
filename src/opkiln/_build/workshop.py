"""What the steps of one build share."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opkiln._build import diagnostics, plan
from opkiln._build.requirements import require_tools
from opkiln._build.runner import Outcome, Runner
from opkiln._build.scan import Scanner
from opkiln._cache import digest
from opkiln._cache.anchors import is_within_any
from opkiln._cache.inputs import Inputs
from opkiln._cache.observe import Observer, no_inputs
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, add_artifact, work_folder
from opkiln._cache.store import ARTIFACT_KINDS, Store
from opkiln._errors import BuildError, UnavailableError
from opkiln._host import find_program
from opkiln._job import Job
from opkiln._log import warn_once
from opkiln._toolchain import flags, nvcc
from opkiln._toolchain.commands import Command, child_environment
from opkiln._toolchain.compiler import Compiler, probe
from opkiln._toolchain.toolkit import mismatch_message

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/bin/../lib", "/usr/bin/../lib64")


@contextlib.contextmanager
def open_workshop(job: Job, store: Store, force: bool = False) -> Iterator[Workshop]:
    require_tools(job)
    with work_folder(store) as work, Runner(job.settings.verbose) as runner:
        try:
            yield Workshop(job, store, work, runner, force)
        except BuildError:
            os.stat(work)  # if the cache was deleted under the compiler, that is the error
            raise


class Workshop:
    def __init__(self, job: Job, store: Store, work: str, runner: Runner, force: bool) -> None:
        self.job, self.store, self.work, self.runner, self.force = job, store, work, runner, force
        self._pins: list[Pin] = []
        self._folder_numbers = itertools.count()
        self.root = job.request.root
        self.environment = child_environment(self.root, work) | (
            {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"} if force else {}
        )
        self.scanner = scanner_for(job)
        self.due_orders: set[str] = set()
        """Precompiled headers that would pay, to be made once this build is done."""
        self.cuda_threads = 1

        self.toolkit = self._probe_toolkit() if job.cuda else None
        self.codes = (
            job.cuda.codes_to_build(self.toolkit.architectures, self.toolkit.version)
            if job.cuda and self.toolkit and job.has_device_code()
            else ()
        )
        headers = plan.generated_headers(job)
        links = self.toolkit and self.toolkit.wheel_libraries
        self.plan = plan.Plan(
            job,
            self.keep_texts(headers) if headers else None,
            self.toolkit,
            self.codes,
            self._keep_links(links) if links else None,
        )
        self.flags = {language: self.plan.compile_flags(language) for language in job.commands}
        self.compilers = {
            language: self._probe(language, self.flags[language])
            for language in job.commands
            if language != "cuda"
        }
        if self.toolkit:
            host = self._cuda_host(self.toolkit)
            self.compilers["cuda"] = nvcc.as_compiler(
                job.commands["cuda"], self.toolkit, host, self.flags["cuda"], self.root
            )

        # Their files are not tracked, since the key stands for them.
        self.fixed = [
            *filter(None, [job.framework.folder]),
            *plan.fixed_include_dirs(job),
            *map(store.path, (*ARTIFACT_KINDS, "trees", "tmp")),
            _PACKAGE,
        ]
        self.fixed += [os.path.dirname(dependency.library.path) for dependency in job.dependencies]
        self.system = self._system_folders()

    def folder(self) -> str:
        """A new folder for one step."""
        os.mkdir(folder := f"{self.work}/{next(self._folder_numbers)}")
        return folder

    def keep_texts(self, texts: Mapping[str, str]) -> str:
        """Writes files into a folder of the store, where the file that an error names can still be opened."""
        paths = [Path(self.folder(), name) for name in texts]
        for path in paths:
            path.write_text(texts[path.name], encoding="utf-8", errors="surrogateescape")
        artifact = add_artifact(self.store, "texts", self.job.request.name, list(map(str, paths)))
        self._pins.append(artifact.pin)
        return self.store.path(artifact.name)

    def name_of(self, source: str) -> str:
        """The same wherever the project and the cache are."""
        return self.job.anchors.abstract(source) if source in self.job.sources else os.path.basename(source)

    def observer(self, expected: Iterable[str] = ()) -> Observer:
        return Observer(self.job.anchors, self.fixed, self.system, expected)

    def is_own(self, path: str) -> bool:
        """Whether the user wrote this file."""
        path = os.path.join(self.root, path)
        if is_within_any(path, [self.store.path("texts")]):
            return True
        return os.path.isfile(path) and not is_within_any(path, [*self.fixed, *self.system])

    def run(self, argv: Sequence[str], tuning: Sequence[str] = (), extra: Mapping[str, str] = {}) -> Outcome:
        """`tuning` and `extra` trade memory for time, so a second try goes without them."""
        outcome = self.runner.run([*argv, *tuning], self.root, {**self.environment, **extra})
        if outcome.starved or outcome.lacked_processes:
            cause = "was killed for memory" if outcome.starved else "met the limit of processes"
            warn_once(f"a compiler for {self.job.request.name!r} {cause}; trying it again alone")
            outcome = self.runner.run(argv, self.root, self.environment, alone=True)
        return outcome

    def error(self, step: str, outcome: Outcome, verdicts: str = "") -> BuildError:
        return diagnostics.build_error(
            self.job.request.name,
            step,
            outcome,
            self.store,
            self.is_own,
            verdicts,
            has_cuda=bool(self.toolkit),
        )

    def programs_as_inputs(self, drivers: Mapping[str, str], tools: Mapping[str, str]) -> Inputs:
        abstract = self.job.anchors.abstract
        inputs = no_inputs()
        inputs["drivers"] = [abstract(name) for name in drivers]
        for name, path in {**drivers, **tools}.items():
            inputs["toolchain"]["files"][abstract(name)] = list(digest.of_file(path))
        return inputs

    def compiler_identity(self, language: str) -> list[str]:
        compiler = self.compilers[language]
        programs = {**compiler.drivers, **compiler.tools}.values()
        arguments = self.job.abstract_flags(self.job.commands[language].arguments)
        return [compiler.version, *sorted({digest.of_file(path)[0] for path in programs}), *arguments]

    def _keep_links(self, targets: Mapping[str, str]) -> str:
        """Returns a folder of the store with a symbolic link of each name."""

        def lay_out() -> str:
            folder = self.store.make_folder("trees", digest.of_value(targets))
            Path(folder, WORK_PIN).touch()
            self._pins.append(Pin(f"{folder}/{WORK_PIN}"))
            for name, target in targets.items():
                with contextlib.suppress(FileExistsError):
                    os.symlink(target, f"{folder}/{name}")
            return folder

        return self.store.retrying(lay_out)

    def _cuda_host(self, toolkit: nvcc.Toolkit) -> Compiler:
        """Returns nvcc's host compiler: the one that is chosen for it, else the C++ compiler or an older one."""
        command, cxx = self.job.commands["cuda"], self.compilers["c++"]
        words = [*command.arguments, *self.flags["cuda"]]
        name = nvcc.host_in(words) or os.environ.get("NVCC_CCBIN")
        if not name and (
            name := nvcc.older_host(cxx, toolkit, words, may_choose=not self.job.commands["c++"].asked)
        ):
            warn_once(
                f"{cxx.version} is too new for nvcc {toolkit.version}, so .cu files are compiled with {name}"
            )
        if not name:
            return cxx
        path = find_program(f"{name}/gcc" if os.path.isdir(name) else name)
        host = self._probe("c++", [], Command("NVCC_CCBIN", (), name, path, ()))
        drivers = {
            os.path.abspath(found) if "/" in name or found != path else f"<PATH>/{name}": found
            for found in host.drivers.values()
        }
        return host._replace(drivers=drivers, include_dirs=(*cxx.include_dirs, *host.include_dirs))

    def _probe(self, language: str, words: Sequence[str], command: Command | None = None) -> Compiler:
        # Forced includes would make the probe as slow as a compile.
        kept = [
            value for option, value in flags.split_options(words, flags.FORCED_INCLUDE_OPTIONS) if not option
        ]
        return probe(command or self.job.commands[language], language, kept, self.root, self.environment)

    def _probe_toolkit(self) -> nvcc.Toolkit:
        job = self.job
        nvcc.require_plain_paths(
            [self.root, self.work, *job.sources, *job.include_dirs, *plan.fixed_include_dirs(job)]
        )
        command, framework = job.commands["cuda"], job.framework
        toolkit = nvcc.probe_toolkit(command, job.commands["c++"].require()[0], self.root, self.environment)
        wanted = framework.cuda_version
        if wanted and wanted.partition(".")[0] != toolkit.version.partition(".")[0]:
            raise UnavailableError(
                mismatch_message(str(command.program), toolkit.version, framework.name, wanted)
            )
        return toolkit

    def _system_folders(self) -> list[str]:
        searched = [
            path for found in self.compilers.values() for path in (*found.include_dirs, *found.library_dirs)
        ]
        own = tuple(f"<{label}>" for label in self.job.own_folders())
        folders = [folder for folder in searched if not self.job.anchors.abstract(folder).startswith(own)]
        folders += _SYSTEM_LIBRARIES
        if self.toolkit:
            folders += [self.toolkit.home, *map(os.path.dirname, self.toolkit.wheel_libraries.values())]
        return [folder for folder in dict.fromkeys(folders) if not is_within_any(self.root, [folder])]


def scanner_for(job: Job) -> Scanner:
    given = (
        word
        for language, command in job.commands.items()
        for word in (*command.arguments, *plan.Plan(job).own_flags(language))
    )
    words = flags.with_responses(given, job.request.root)
    folders = [*flags.values_of(words, flags.INCLUDE_OPTIONS), *job.search_variables.get("CPATH", ())]
    fixed = plan.fixed_include_dirs(job)
    paths = dict.fromkeys(map(job.request.path, folders))
    return Scanner([path for path in paths if not is_within_any(path, fixed) and path != "/usr/include"])
