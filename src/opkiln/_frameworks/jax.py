"""JAX: handlers of XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opkiln._errors import LoadError, UnavailableError
from opkiln._frameworks import modules
from opkiln._frameworks.base import Framework, Opened, Setting, package_folder
from opkiln._host.linker import open_library
from opkiln._spec.request import Request
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

_PLATFORMS = {"": "cpu", "_cuda": "CUDA"}
_OLDEST_API = (0, 1)
_METADATA_EXTENSION = 1
_CALL_FRAME_SIZE = 168  # a handler insists on exactly this
_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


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
        contents = library.record["contents"]
        handle = open_library(library.path)
        module = modules.import_module(library) if contents["module"] else None
        offered = {*contents["functions"], *(modules.public_names(module) if module else ())}

        def find(name: str) -> Any:
            # XLA never lets go of a name, so each build has its own.
            target = f"{library.record['name']}.{name}.{library.digest[:16]}"
            for suffix, platform in _PLATFORMS.items():
                if name + suffix in contents["functions"]:
                    address = ctypes.cast(handle[name + suffix], ctypes.c_void_p).value
                elif name + suffix in offered and module:
                    address = _address_in(module, name + suffix)
                else:
                    continue
                if not address:
                    return getattr(module, name + suffix)
                self._register(target, name + suffix, address, platform)
            import jax

            return functools.partial(jax.ffi.ffi_call, target)

        hint = "Define it with XLA_FFI_DEFINE_HANDLER_SYMBOL, and do not hide it with -fvisibility=hidden."
        return Opened({*offered, *(name.removesuffix("_cuda") for name in offered)}, find, hint, module)

    def _register(self, target: str, name: str, address: int, platform: str) -> None:
        import jax

        # JAX may only queue a registration, and a bad one then fails the first array operation of any kind.
        version = _api_version(_Handler(address))
        if version is None:
            raise LoadError(
                f"{name!r} is not an XLA FFI handler. Define it with XLA_FFI_DEFINE_HANDLER_SYMBOL."
            )
        if not _OLDEST_API <= version <= self._api:
            raise LoadError(
                "the handler {!r} is built for XLA FFI {}.{}, but this jaxlib takes {}.{} to {}.{}. ".format(
                    name, *version, *_OLDEST_API, *self._api
                )
                + "Build it against this jaxlib's headers, or install the jax that it was built for."
            )
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(_Handler(address)), platform=platform)


def _address_in(module: ModuleType, name: str) -> int | None:
    """The pointer in the capsule that an attribute is or returns; None for any other attribute."""
    value = getattr(module, name)
    if callable(value) and not isinstance(value, type):
        try:
            value = value()
        except TypeError:
            return None
    if type(value).__name__ != "PyCapsule":
        return None
    text, pointer, capsule = ctypes.c_char_p, ctypes.c_void_p, ctypes.py_object
    label = ctypes.PYFUNCTYPE(text, capsule)(("PyCapsule_GetName", ctypes.pythonapi))(value)
    return int(
        ctypes.PYFUNCTYPE(pointer, capsule, text)(("PyCapsule_GetPointer", ctypes.pythonapi))(value, label)
    )


def _api_version(handler: Callable[[int], int | None]) -> tuple[int, int] | None:
    """Asks as XLA does. The structures of xla/ffi/api/c_api.h are laid out here as 64-bit words."""

    def words(*first: int) -> ctypes.Array[ctypes.c_uint64]:
        return (ctypes.c_uint64 * 32)(*first)

    # A handler checks sizes through the API, and calls it to make an error if it dislikes one.
    refuse = _Handler(lambda arguments: 1)
    api = words(256, 0, 24, 0, 0, 0, *[ctypes.cast(refuse, ctypes.c_void_p).value or 0] * 26)
    metadata = words(256, 24)
    extension = words(32, _METADATA_EXTENSION, 0, ctypes.addressof(metadata))
    frame = words(_CALL_FRAME_SIZE, ctypes.addressof(extension), ctypes.addressof(api))
    if handler(ctypes.addressof(frame)) or not metadata[3]:
        return None
    return metadata[3] & 0xFFFFFFFF, metadata[3] >> 32
