"""JAX: handlers of XLA's foreign function interface."""

from __future__ import annotations

import importlib.util
import re
from typing import TYPE_CHECKING, Any

from opkiln._base.errors import UnavailableError
from opkiln._base.namedtuple import cached_property
from opkiln._frameworks import Framework, package_folder
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

_PLUGINS = {
    "cuda": [f"jax_cuda{major}_plugin" for major in (12, 13, 14)],
    "rocm": [f"jax_rocm{major}_plugin" for major in (60, 7, 8)],
}


class Adapter(Framework):
    name = "jax"
    folder: str
    distribution = "jax"
    uses_python = True

    def __init__(self) -> None:
        package_folder("jax", "jax")
        self.folder = package_folder("jaxlib", "jax")
        header = f"{self.folder}/include/xla/ffi/api/c_api.h"
        try:
            with open(header, encoding="utf-8") as file:
                major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", file.read()))
            with open(f"{self.folder}/version.py", encoding="utf-8") as file:
                self.identity = re.findall(
                    r"""(?m)^_(?:release_version|git_hash)\b.*= ['"](.*)['"]""", file.read()
                )
        except (OSError, ValueError):
            raise UnavailableError(f"this jaxlib lacks XLA's FFI headers ({header}). Upgrade jax.") from None
        self.api = (major, minor)
        self.facts = {"XLA FFI": f">={major}.{minor}"}

    def include_dirs(self) -> list[str]:
        return [f"{self.folder}/include"]

    def library_dirs(self) -> list[str]:
        return [self.folder]

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        return [] if language == "c" else ["-std=c++17"]

    @cached_property
    def gpu_vendor(self) -> str | None:  # type: ignore[override]
        found = (name for name, plugins in _PLUGINS.items() if any(map(importlib.util.find_spec, plugins)))
        return next(found, None)

    def lacks_cuda(self) -> str | None:
        return (
            None
            if self.gpu_vendor == "cuda"
            else "jax has no CUDA plugin here. Install jax[cuda13] or jax[cuda12]."
        )

    def cmake_variables(self) -> dict[str, str]:
        return {"XLA_DIR": self.include_dirs()[0]}

    def inspect(self, binary: Binary) -> dict[str, Any]:
        module = binary.module_name()
        return {
            "module": module,
            "functions": [f for f in binary.c_functions() if not f.startswith("PyInit_")],
        }
