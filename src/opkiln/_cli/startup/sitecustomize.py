"""Run by each Python under `opkiln run`. It patches torch's loader if and when that is imported."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every child process
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _PatchAfterImport:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch.utils.cpp_extension" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # A child may be another Python, which has torch but not opkiln.
        if spec and spec.loader and importlib.util.find_spec("opkiln"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                importlib.import_module("opkiln.compat.torch").patch()

            loader.exec_module = execute_and_patch
        return spec


def _step_aside() -> None:
    """Leaves `sys.path` as it would have been, and runs the sitecustomize that this one hides."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


sys.meta_path.insert(0, _PatchAfterImport())
_step_aside()
