"""JAX: handlers of XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import importlib.util
import re
from typing import TYPE_CHECKING, Any

from opkiln._errors import UnavailableError
from opkiln._frameworks import modules
from opkiln._frameworks.base import Framework, Opened, Setting, package_folder
from opkiln._host.linker import open_library
from opkiln._spec.request import Request
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary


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
        self._api = (major, minor)
        self.facts = {"XLA FFI": f">={major}.{minor}"}

    def include_dirs(self) -> list[str]:
        return [f"{self.folder}/include"]

    def library_dirs(self) -> list[str]:
        return [self.folder]

    def compile_flags(self, request: Request, language: str) -> list[str]:
        return [] if language == "c" else ["-std=c++17"]

    def lacks_cuda(self) -> str | None:
        if any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13, 14)):
            return None
        return "jax has no CUDA plugin here. Install jax[cuda13] or jax[cuda12]."

    def cmake_variables(self) -> dict[str, str]:
        return {"XLA_DIR": self.include_dirs()[0]}

    def inspect(self, binary: Binary) -> dict[str, Any]:
        module = modules.module_name(binary)
        return {
            "module": module,
            "functions": [f for f in binary.c_functions() if not f.startswith("PyInit_")],
        }

    def prepare(self) -> None:
        import jax  # noqa: F401

    def open(self, library: Library, setting: Setting) -> Opened:
        from opkiln._frameworks import xla

        contents = library.record["contents"]
        handle = open_library(library.path)
        module = modules.import_module(library) if contents["module"] else None
        functions = {
            name: ctypes.cast(handle[name], ctypes.c_void_p).value or 0 for name in contents["functions"]
        }
        members = {name: getattr(module, name) for name in modules.public_names(module)} if module else {}
        names = {form for name in (*functions, *members) for form in (name, xla.operator_name(name))}
        hint = "Define it with XLA_FFI_DEFINE_HANDLER_SYMBOL, and do not hide it with -fvisibility=hidden."
        return Opened(names, xla.Handlers(library, functions, members, self._api).find, hint, module)
