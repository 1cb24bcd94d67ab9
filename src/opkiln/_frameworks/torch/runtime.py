"""Opens a library for torch."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch  # noqa: F401

from opkiln import _platform
from opkiln._base.log import warn_once
from opkiln._formats import Library
from opkiln._frameworks import LoadContext, Opened, modules


def claims(library: Library) -> Collection[str]:
    if not library.record["contents"]["dispatcher"]:
        return ()
    from opkiln._frameworks.torch.dispatcher import claims

    return claims(library)


def open_library(library: Library, context: LoadContext) -> Opened:
    contents = library.record["contents"]
    if contents.get("own openmp") and _platform.loader().is_loaded("libgomp.so.1"):
        warn_once(
            f"{library.record['name']} runs ATen's loops on LLVM's OpenMP runtime, and torch uses GNU's. Where "
            "their thread counts differ, at::parallel_reduce gives wrong results. Build it with gcc."
        )
    found: dict[str, Any] = {}
    claims: Collection[str] = ()
    build = None
    if contents["dispatcher"]:
        from opkiln._frameworks.torch.dispatcher import register

        found, claims, build = register(library, context)
    elif not contents["module"]:
        _platform.loader().open_library(library.path)
    module = modules.import_module(library) if contents["module"] else None
    if module:
        found |= {name: getattr(module, name) for name in modules.public_names(module)}
    hint = "Bind it in PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or define it in TORCH_LIBRARY."
    if build:
        build.module = module
    return Opened(found, found.__getitem__, hint, module, claims, registration=build)
