"""Puts opkiln's functions into torch's builder, now or when that is imported."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opkiln._base.errors import OpkilnError
from opkiln.compat import _stock


class _AfterImport:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._searching = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _stock.NAME or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action()

            loader.exec_module = execute_and_act
        return spec


def patch(functions: dict[str, Any]) -> None:
    """Patches torch's builder now or once the program imports it: that import asks for CUDA, which spoils forks."""
    if _stock.NAME in sys.modules:
        _patch_now(functions)
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(lambda: _patch_now(functions)))


def _patch_now(functions: dict[str, Any]) -> None:
    stock = vars(sys.modules[_stock.NAME])
    if _stock.stand_ins and stock.get("__getattr__") is _stock.stand_ins["__getattr__"]:
        return
    made_lazily, has_class = stock.get("__getattr__"), stock.pop("BuildExtension", None)

    def attribute(name: str) -> Any:
        """Serves as the module's __getattr__, and makes BuildExtension on first use, since it brings in Cython."""
        if name == "BuildExtension":
            return stock.setdefault(
                name, importlib.import_module(f"{__package__}._torch_setuptools").BuildExtension
            )
        if made_lazily:
            return made_lazily(name)
        raise AttributeError(f"module {_stock.NAME!r} has no attribute {name!r}")

    def own_class() -> Any:
        found = has_class or (made_lazily and made_lazily("BuildExtension"))
        stock.pop("BuildExtension", None)
        return found

    def find_cuda_home() -> str | None:
        return _stock.originals["_find_cuda_home"]() or stock.get("CUDA_HOME")

    _stock.stand_ins = functions | {
        # Packages ask before they call `load`, which no longer needs ninja.
        "is_ninja_available": lambda: not _stock.is_building() or _stock.originals["is_ninja_available"](),
        "_find_cuda_home": find_cuda_home,
        "__getattr__": attribute,
    }
    _stock.originals = {name: stock[name] for name in _stock.stand_ins if name in stock} | {
        "class": own_class
    }
    stock.update(_stock.stand_ins)
    if not stock.get("CUDA_HOME") and sys.modules["torch"].version.cuda:
        stock["CUDA_HOME"] = _home_of_the_wheels()


def _home_of_the_wheels() -> str | None:
    """Returns the toolkit that opkiln finds. Packages ask torch for one, and it knows nothing of NVIDIA's wheels."""
    from opkiln._gpu.cuda.places import find_toolkit

    try:
        return find_toolkit("torch", sys.modules["torch"].version.cuda)[1]
    except OpkilnError:
        return None
