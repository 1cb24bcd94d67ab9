"""One adapter per framework. No other layer but `compat` names a framework."""

from __future__ import annotations

import importlib

from opkiln._frameworks.base import Framework


def find_framework(name: str) -> Framework:
    """Raises UnavailableError if it is not installed. The framework itself is not imported."""
    return adapter_for(name)()


def adapter_for(name: str) -> type[Framework]:
    adapter: type[Framework] = importlib.import_module(f"{__name__}.{name}").Adapter
    return adapter
