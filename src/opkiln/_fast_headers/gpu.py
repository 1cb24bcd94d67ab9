"""Gives a GPU vendor what it needs to compile one source as steps: the `StepRunner` of `_gpu/protocols.py`."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from opkiln._builder import depfile
from opkiln._builder.runner import Outcome
from opkiln._fast_headers.cxx import Command, CxxCompile, support_objects
from opkiln._fast_headers.slicing import TRAP, Slice, Slicer, require_no_trap
from opkiln._fast_headers.steps import Pool, Steps


class GpuSteps(Steps):
    trap = f"{{ void {TRAP}_kernel(); {TRAP}_kernel(); }}"

    def __init__(self, pool: Pool, identity: object, slicer: Slicer | None, model: Command) -> None:
        """Without a slicer, each text is compiled whole. `model` has what all commands of the source share."""
        super().__init__(pool, identity)
        self._slicer, self._model = slicer, model
        self.headers: dict[str, None] = {}
        self.slices: list[Slice] = []
        self.precompiled = False

    def preprocess(self, argv: Sequence[str], text: str) -> None:
        rule = f"{text}.d"
        self.together(
            lambda: self.run([*argv, *depfile.flags(rule), "-o", text], [text, rule]),
            lambda: self._slicer and self._slicer.program(self),
        )
        self.headers |= dict.fromkeys(depfile.read_depfile(rule, self.pool.cwd))

    def slice(self, text: str, for_device: bool, implied: Sequence[str]) -> list[str] | None:
        options = [*(["--device"] if for_device else ["--host", "--support"]), "--keep", " ".join(implied)]
        if not (sliced := self._slicer and self._slicer.slice(self, text, list(self.headers), options)):
            return None
        self.slices.append(sliced)
        Path(text).write_bytes(sliced.read("head.ii") + sliced.read("rest.ii"))
        return sliced.names("registered")

    def require_complete(self, code: str) -> None:
        self.accept(require_no_trap(Outcome(self._model.argv, self.pool.cwd, 0, ""), code))

    def compile_generated(self, argv: Sequence[str], source: str, includes: Sequence[str]) -> Sequence[str]:
        def make() -> tuple[Sequence[str], str]:
            own = command._replace(source=source, is_typed=False, options=())
            return self._compile(own, bool(self.slices)), ""

        command = self._model._replace(argv=argv)
        # With a precompiled header its functions come in another order.
        key = [*argv, str(command.may_precompile)]
        supported = [sliced for sliced in self.slices if sliced.has_support()]
        made = self.together(
            lambda: self.cached(key, [source, *includes], make),
            *(functools.partial(support_objects, self, command, sliced) for sliced in supported),
        )
        return [path for paths in made for path in paths]

    def compile_side(
        self, argv: Sequence[str], action: Sequence[str], for_device: bool, implied: Sequence[str]
    ) -> Sequence[str]:
        # Nothing here would show a kernel that `--device` has lost.
        options = [*([] if for_device else ["--host", "--support"]), "--keep", " ".join(implied)]
        command = self._model._replace(argv=argv, language="cuda", action=action, options=options)
        return self._compile(command._replace(is_cached=not for_device), True)

    def _compile(self, command: Command, may_slice: bool) -> Sequence[str]:
        if self._slicer and may_slice:
            compile = CxxCompile(self, self._slicer, command)
            try:
                made = compile.run(list(self.headers))
            finally:
                self.slices += filter(None, [compile.slice])
            if made:
                self.headers |= dict.fromkeys(compile.headers if command.is_typed else ())
                self.precompiled |= made.precompiled
                return made.files
        folder = self.folder()
        output, rule = f"{folder}/unit.o", f"{folder}/unit.d"
        hidden = [] if command.is_typed else [f"-ffile-prefix-map={os.path.dirname(command.source)}=."]
        argv = [
            *command.argv,
            *hidden,
            "-x",
            command.language,
            *command.action,
            command.source,
            *depfile.flags(rule),
        ]
        self.accept(require_no_trap(self.attempt([*argv, "-o", output], [output, rule]), output))
        self.headers |= dict.fromkeys(depfile.read_depfile(rule, self.pool.cwd) if command.is_typed else ())
        return [output]
