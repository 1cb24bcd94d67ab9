"""Imports a library as a Python module, under a name that no one else can have."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from types import BuiltinFunctionType, ModuleType

from opkiln._base.errors import LoadError
from opkiln._formats import Library

_PREFIX = "opkiln.loaded"


def import_module(library: Library) -> ModuleType:
    if library.origin == "prebuilt" and (imported := _imported_already(library.path)):
        return imported
    # Python and pybind11 both cache modules by name, so the name holds the library's digest.
    name = f"{_PREFIX}_{library.digest}.{library.record['contents']['module']}"
    loader = ExtensionFileLoader(name, library.path)
    spec = ModuleSpec(name, loader, origin=library.path)
    spec.has_location = True
    try:
        module = module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        if "is already registered" not in str(error):
            raise
        raise LoadError(
            f"pybind11 allows one binding of a C++ class in a process, and refused this one ({error}). "
            "Restart the process, or bind the class with py::module_local()."
        ) from error
    finally:
        sys.modules.pop(name, None)
    _make_picklable(module, name, f"{_PREFIX}.{library.record['name']}")
    return module


def public_names(module: ModuleType) -> list[str]:
    return [name for name in vars(module) if not name.startswith("__") or name == "__version__"]


def _imported_already(path: str) -> ModuleType | None:
    name = os.path.basename(path)
    for module in list(sys.modules.values()):
        # Lazy modules import themselves when asked for an attribute.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(name) and os.path.realpath(file) == os.path.realpath(path):
            return module
    return None


def _make_picklable(holder: object, private: str, stable: str) -> None:
    """Gives classes and functions a `__module__` that survives a rebuild, and a module of that name to be found in."""
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{private}."):
            _make_picklable(value, private, stable)
        elif isinstance(value, type | BuiltinFunctionType) and str(value.__module__).startswith(private):
            home = value.__module__.replace(private, stable)
            try:
                value.__module__ = home
            except TypeError:  # a static type of the C API
                continue
            if isinstance(holder, ModuleType):
                setattr(sys.modules.setdefault(home, ModuleType(home)), name, value)
            _make_picklable(value, private, stable)
