"""Finds ROCm's toolkit and its runtime. Nothing here starts a process."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator

from opkiln._base.namedtuple import NamedTuple
from opkiln._platform import find_program, search
from opkiln._toolchain.commands import Command, words_of

ARCHS_VARIABLE = "PYTORCH_ROCM_ARCH"
FRAMEWORKS = ("portable", "ctypes", "jax", "python")
"""Those whose GPU sources opkiln compiles for AMD itself."""
_USUAL_HOME = "/opt/rocm"
_COMPILERS = ("lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/amdclang++", "bin/clang++")
_BITCODE = ("amdgcn/bitcode", "lib/amdgcn/bitcode", "lib/llvm/amdgcn/bitcode")


class Runtime(NamedTuple):
    major: str
    path: str | None
    """None for a torch that leaves it to the dynamic linker."""


def homes() -> Iterator[tuple[str, str]]:
    """Yields how each folder that may hold ROCm was found, and the folder. One that the user names is the only one."""
    for variable in ("ROCM_HOME", "ROCM_PATH"):
        if home := os.environ.get(variable):
            yield variable, os.path.abspath(home)
            return
    if hipcc := find_program("hipcc"):
        yield "PATH", os.path.dirname(os.path.dirname(os.path.realpath(hipcc)))
    yield "conda", os.environ.get("CONDA_PREFIX", sys.prefix)
    yield "usual folder", _USUAL_HOME


def of_torch() -> Runtime | None:
    """Returns the runtime of the installed torch, if that is built for ROCm. It does not import torch."""
    torch = sys.modules.get("torch")
    spec = getattr(torch, "__spec__", None) if "torch" in sys.modules else importlib.util.find_spec("torch")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else ""
    version = _found_in(f"{folder}/version.py", r"""(?m)^hip\b.*= ['"](\d+)\.""") if folder else []
    library = f"{folder}/lib/libamdhip64.so"
    return Runtime(version[0], library if os.path.isfile(library) else None) if version else None


def runtime() -> Runtime | None:
    if found := of_torch():
        return found
    searched = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *search().default_folders()]
    for folder in (*(f"{home}/lib" for _, home in homes()), *searched):
        for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            if match := re.fullmatch(r"libamdhip64\.so\.(\d+)", name):
                return Runtime(match[1], f"{folder}/{name}")
    return None


def version_of(home: str) -> str:
    return ".".join(
        _found_in(f"{home}/include/hip/hip_version.h", r"#define HIP_VERSION_M(?:AJ|IN)OR +(\d+)")
    )


def bitcode_of(home: str) -> str | None:
    folders = [
        *filter(None, [os.environ.get("HIP_DEVICE_LIB_PATH")]),
        *(f"{home}/{rest}" for rest in _BITCODE),
    ]
    return next((folder for folder in folders if os.path.isfile(f"{folder}/ocml.bc")), None)


def find_toolkit() -> tuple[Command, str | None]:
    """Returns the clang that compiles HIP, and ROCm's folder."""
    sought = list(homes())
    home = next((home for _, home in sought if version_of(home)), None)
    launcher, words = words_of("HIPCXX")
    program = next(
        filter(None, map(find_program, words[:1] or [f"{home}/{name}" for name in _COMPILERS])), None
    )
    if not home:
        places = ", ".join(f"{folder} ({source})" for source, folder in sought)
        obstacle = f"no ROCm toolkit was found in {places}. Install one, or set ROCM_PATH to its folder."
    elif not program:
        lacks = f"HIPCXX is {words[0]}, which cannot be run" if words else f"the ROCm in {home} has no clang"
        obstacle = f"{lacks}. Install ROCm's compiler, or set HIPCXX to a clang++."
    elif not bitcode_of(home):
        obstacle = f"the ROCm in {home} has no device libraries. Install them, or set HIP_DEVICE_LIB_PATH."
    else:
        return Command("HIPCXX", launcher, None, program, tuple(words[1:])), home
    return Command("HIPCXX", (), None, None, (), obstacle), None


def _found_in(path: str, pattern: str) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return re.findall(pattern, file.read())
    except OSError:
        return []
