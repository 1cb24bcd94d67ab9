"""One adapter per framework. No other layer but `compat` names a framework."""

from __future__ import annotations

import importlib
import sys

from opkiln._frameworks.base import Framework


def find_framework(name: str) -> Framework:
    """Raises UnavailableError if it is not installed. The framework itself is not imported."""
    return adapter_for(name)()


def adapter_for(name: str) -> type[Framework]:
    adapter: type[Framework] = importlib.import_module(f"{__name__}.{name}").Adapter
    return adapter


def is_in_distributed_job() -> bool:
    """Whether a framework of this process has joined a group of processes."""
    modules = (sys.modules.get(f"{name}.distributed") for name in ("torch", "jax", "paddle"))
    return any(getattr(module, "is_initialized", bool)() for module in modules)
