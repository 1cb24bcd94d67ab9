"""Runs CUDA sources on the CPU. This module only says what a build needs; `_builder/emulation.py` compiles."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence

from opkiln._toolchain import flags

_FOLDER = os.path.dirname(__file__)
INCLUDE_DIR = os.path.join(_FOLDER, "include")
RUNTIME_SOURCE = os.path.join(_FOLDER, "runtime", "runtime.cpp")
ARCHITECTURE = "-D__CUDA_ARCH__=800"
# The emulator is these, so they are not linked.
_REPLACED = ("cuda", "cudart", "cudart_static", "cudadevrt")

# Kernels read one type's memory as another's, and count on overflow to wrap.
_AS_ON_A_GPU = (
    "-fno-strict-aliasing",
    "-fwrapv",
    "-Wno-unknown-pragmas",
    "-Wno-attributes",
    "-fno-math-errno",
)
_VERSION = (
    "-D__CUDACC__",
    "-D__CUDACC_VER_MAJOR__=13",
    "-D__CUDACC_VER_MINOR__=0",
    "-D__CUDACC_EXTENDED_LAMBDA__",
)


@functools.cache
def identity() -> str:
    """Returns a digest of the emulator, for the key."""
    import hashlib

    digest, shared = hashlib.sha256(), os.path.join(os.path.dirname(_FOLDER), "include")
    found = (
        f"{top}/{name}" for folder in (_FOLDER, shared) for top, _, names in os.walk(folder) for name in names
    )
    for path in sorted(path for path in found if not path.endswith(".pyc")):
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def host_flags() -> list[str]:
    """Returns the flags for every source of an emulated library."""
    return ["-DOPKILN_EMULATED", "-pthread", "-isystem", INCLUDE_DIR]


def runtime_flags(testing: Sequence[str], is_strict: bool) -> list[str]:
    """Returns the flags for `RUNTIME_SOURCE`, which gets none of the user's."""
    return [
        "-std=c++17",
        "-fPIC",
        "-fvisibility=hidden",
        "-w",
        *testing,
        "-O2",
        *["-DOPKILN_DEBUG"] * is_strict,
    ]


def libraries(asked: Iterable[str]) -> list[str]:
    return [*(name for name in asked if name not in _REPLACED), "dl"]


def gpu_source_flags(cudaflags: Sequence[str]) -> list[str]:
    """Returns the flags for a .cu file. Of the GPU compiler's own, only those of the language and the host count."""
    kept = ["-std=c++17", *_AS_ON_A_GPU, *_VERSION, "-include", os.path.join(INCLUDE_DIR, "cuda_runtime.h")]
    for option, value in flags.split_options(
        _with_short_names(cudaflags), ("-D", "-U", "-I", "-isystem", "-include")
    ):
        kept += [option, value] if option else [value] if value.startswith("-std=") else []
    return kept


def _with_short_names(words: Iterable[str]) -> list[str]:
    names = {
        "--define-macro": "-D",
        "--undefine-macro": "-U",
        "--include-path": "-I",
        "--pre-include": "-include",
    }
    found, rest = [], iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if name not in (*names, "-Xcompiler", "--compiler-options", "-std", "--std"):
            found.append(word)
            continue
        value = value if has_value else next(rest, "")
        if name in names:
            found += [names[name], value]
        else:
            found += [f"-std={value}"] if name.endswith("-std") else value.replace(",", " ").split()
    return found
