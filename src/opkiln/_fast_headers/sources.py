"""Decides for each source of a build whether it is sliced, and what follows if that fails."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from opkiln._base import log
from opkiln._builder import diagnostics
from opkiln._builder.context import BuildContext
from opkiln._builder.runner import Outcome
from opkiln._builder.shortcuts import Product, Task
from opkiln._cache import digest
from opkiln._cache.path_map import is_within
from opkiln._fast_headers import cmake, slicing
from opkiln._fast_headers.cxx import Command, CxxCompile
from opkiln._fast_headers.gpu import GpuSteps
from opkiln._fast_headers.slicing import Slice, Slicer
from opkiln._fast_headers.steps import Pool, StepFailed, Steps
from opkiln._toolchain import flags, launchers

_ROOM_FOR_HEADERS = 2**30


class Sources:
    def __init__(self, context: BuildContext) -> None:
        self._context = context
        name, store = context.target.request.name, context.store
        self._pool = Pool(
            store,
            context.runner,
            context.work,
            context.root,
            context.environment,
            name,
            context.slots,
            context.force,
        )
        libraries = [
            folder for folder in (*context.fixed, *context.system) if not is_within(folder, store.top)
        ]
        search = [folder for compiler in context.compilers.values() for folder in compiler.include_dirs]
        self._slicer = Slicer(
            context.compilers["c++"].argv,
            context.compiler_identity("c++"),
            sorted(set(libraries)),
            list(dict.fromkeys(search)),
        )
        self._suspects: set[str] = set()
        """Sources whose slice has failed. If the whole text does not, they are never sliced again."""

    def compile_cxx(self, task: Task) -> Product | None:
        if not self._may_slice(task):
            return None
        steps = Steps(self._pool, self._identity(task))
        compile = CxxCompile(steps, self._slicer, self._command(task)._replace(launcher=task.launcher))
        try:
            made = compile.run()
        except StepFailed as failure:
            exact = [task.source] if compile.has_typed_tail else []
            return self._judge(task, failure.outcome, list(filter(None, [compile.slice])), exact)
        steps.remove_folders(keep=made.files if made else ())
        return made and Product(
            self._success(task, steps), made.files, compile.headers, made.precompiled, sliced=True
        )

    def compile_gpu(self, task: Task, is_large: bool) -> Product | None:
        toolkit = self._context.toolkit
        assert toolkit
        # sccache distributes the steps itself, and for a small source ccache is as good.
        if not toolkit.needs_steps and (
            launchers.may_distribute(task.launcher) or (task.launcher and not is_large)
        ):
            return None
        slicer = self._slicer if is_large and self._may_slice(task) else None
        steps = GpuSteps(self._pool, self._identity(task), slicer, self._command(task))
        try:
            objects = toolkit.compile_in_steps(
                steps, task.argv, task.source, self._context.name_of(task.source)
            )
        except StepFailed as failure:
            if product := self._judge(task, failure.outcome, steps.slices, None):
                return product._replace(sliced=not toolkit.needs_steps)
            product = self.compile_gpu(task, is_large=False)
            if product and not product.outcome.status:
                self.note_plain_success(task)
            return product
        steps.remove_folders(keep=objects or ())
        if not objects:
            return None
        return Product(
            self._success(task, steps), objects, list(steps.headers), steps.precompiled, bool(steps.slices)
        )

    def note_plain_success(self, task: Task) -> None:
        if task.source in self._suspects:
            self.never_slice(task)

    def never_slice(self, task: Task) -> None:
        self._context.store.write_note(self._note_key(task), "unsliced")

    def cmake_launcher(self) -> tuple[list[str], dict[str, str]]:
        return cmake.launcher_for(self._context, self._slicer)

    def build_slicer(self) -> None:
        self._slicer.program(Steps(self._pool, None))

    def _judge(
        self, task: Task, outcome: Outcome, slices: Sequence[Slice], exact: Collection[str] | None
    ) -> Product | None:
        """Returns the failure if it is the source's own, or None to have the whole text compiled."""
        if not slices or slicing.is_sources_own(outcome, slices, exact):
            # Should that be wrong, the next try with the same files finds out.
            if slices:
                self._context.store.write_note(self._note_key(task), self._state_of(task))
            return Product(outcome, sliced=True)
        self._suspects.add(task.source)
        log.detail(outcome.output.rstrip(), verbose=False)
        error = diagnostics.first_error(outcome.output, lambda path: path in task.scanned)
        cause = f"to see whether this error remains:\n{error.text}" if error else "since its slice has failed"
        log.notice(f"compiling {task.source} again unsliced, {cause}")
        return None

    def _may_slice(self, task: Task) -> bool:
        context = self._context
        if not slicing.suits(flags.with_responses(task.argv, context.root)):
            return False
        note = None if context.force else context.store.read_note(self._note_key(task))
        if note == "unsliced" or task.source in self._suspects:
            return False
        if note and note == self._state_of(task):
            log.notice(f"compiling {task.source} unsliced, since it has not changed after its last error")
            self._suspects.add(task.source)
            return False
        if note:
            context.store.write_note(self._note_key(task), None)
        return True

    def _command(self, task: Task) -> Command:
        context, compiler = self._context, self._context.compilers[task.language]
        target = context.target
        # A precompiled header changes the order of an object's functions, and a wheel's bytes must not depend on it.
        has_room = target.settings.cache_size >= _ROOM_FOR_HEADERS and not target.request.audience.wheel
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(task.source.split("/"))
        is_users = task.source in target.sources and not is_installed and not target.settings.shared_slots
        return Command(
            task.source,
            task.argv,
            compiler.host_family,
            label=task.source,
            history=digest.of_value([target.request.name, context.name_of(task.source), context.root]),
            may_precompile=task.is_edit and has_room,
            is_users=is_users,
            listing=compiler.listing_flags("RULE"),
        )

    def _identity(self, task: Task) -> object:
        return digest.of_value(
            [self._context.compiler_identity(task.language), self._context.target.environment]
        )

    def _success(self, task: Task, steps: Steps) -> Outcome:
        return Outcome(task.argv, self._context.root, 0, steps.messages())

    def _note_key(self, task: Task) -> str:
        context = self._context
        source = [context.target.request.name, context.name_of(task.source)]
        return digest.of_value(["slice", source, self._identity(task), slicing.version()])

    def _state_of(self, task: Task) -> str:
        return digest.of_value(
            [task.argv, [digest.of_file(path)[0] for path in task.scanned if os.path.isfile(path)]]
        )
