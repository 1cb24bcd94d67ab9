"""What the steps of one build share."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence

from opkiln._build import diagnostics, plan
from opkiln._build.requirements import require_tools
from opkiln._build.runner import Outcome, Runner
from opkiln._build.scan import Scanner
from opkiln._cache import digest
from opkiln._cache.anchors import is_within_any
from opkiln._cache.inputs import Inputs
from opkiln._cache.observe import Observer, no_inputs
from opkiln._cache.store import Store
from opkiln._errors import BuildError
from opkiln._job import Job
from opkiln._log import warn_once
from opkiln._toolchain import flags
from opkiln._toolchain.commands import child_environment
from opkiln._toolchain.compiler import Compiler, probe

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Workshop:
    def __init__(self, job: Job, store: Store, work: str, force: bool) -> None:
        require_tools(job)
        self.job, self.store, self.work, self.force = job, store, work, force
        self.root = job.request.root
        self.runner = Runner(job.settings.verbose)
        self.environment = child_environment(self.root, work) | ({"CCACHE_RECACHE": "1"} if force else {})
        self.flags = {language: plan.compile_flags(job, language) for language in job.commands}
        self.fixed = [*filter(None, [job.framework.folder]), *plan.fixed_include_dirs(job), store.top, _PACKAGE]
        self.compilers = {language: self._probe(language) for language in job.commands}
        self.scanner = scanner_for(job)
        self.due_orders: set[str] = set()
        """Precompiled headers that would pay, to be made once this build is done."""
        searched = [
            folder
            for compiler in self.compilers.values()
            for folder in (*compiler.include_dirs, *compiler.library_dirs)
        ]
        own = [f"<{label}>" for label in job.own_folders()]
        self.system = [folder for folder in searched if not job.anchors.abstract(folder).startswith(tuple(own))]
        self.system += ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/bin/../lib", "/usr/bin/../lib64"]
        self.system = [folder for folder in self.system if not is_within_any(self.root, [folder])]

    def folder(self) -> str:
        """A new folder for one step."""
        return tempfile.mkdtemp(dir=self.work)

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
        if outcome.starved:
            warn_once(f"a compiler for {self.job.request.name!r} was killed for memory; trying it again alone")
            outcome = self.runner.run(argv, self.root, self.environment, alone=True)
        return outcome

    def error(self, step: str, outcome: Outcome, verdicts: str = "") -> BuildError:
        return diagnostics.build_error(self.job.request.name, step, outcome, self.store, self.is_own, verdicts)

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
        arguments = self.job.abstract_flags(compiler.words[1:])
        return [compiler.version, *sorted({digest.of_file(path)[0] for path in programs}), *arguments]

    def _probe(self, language: str) -> Compiler:
        # Forced includes would make the probe as slow as a compile.
        options = flags.split_options(self.flags[language], flags.FORCED_INCLUDE_OPTIONS)
        words = [value for option, value in options if not option]
        return probe(self.job.commands[language], language, words, self.root, self.environment)


def scanner_for(job: Job) -> Scanner:
    words = [word for language in job.commands for word in plan.compile_flags(job, language)]
    folders = [*flags.values_of(words, flags.INCLUDE_OPTIONS), *job.search_variables.get("CPATH", ())]
    fixed = plan.fixed_include_dirs(job)
    paths = dict.fromkeys(map(job.request.path, folders))
    return Scanner([path for path in paths if not is_within_any(path, fixed) and path != "/usr/include"])
