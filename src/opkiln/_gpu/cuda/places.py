"""Finds the CUDA toolkit. Nothing here starts a process."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

from opkiln._base.log import warn_once
from opkiln._base.namedtuple import NamedTuple
from opkiln._base.settings import read
from opkiln._platform import find_program
from opkiln._toolchain.commands import Command, split_launcher, words_of

USUAL_HOME = "/usr/local/cuda"
_WRAPPERS_FOLLOWED = 3
_PIP_MAJORS = (14, 13)  # earlier wheels have no nvcc


class Place(NamedTuple):
    source: str
    """Such as "CUDA_HOME"."""
    sought: str
    nvcc: str | None
    explicit: bool = False
    launcher: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()

    def home(self) -> str | None:
        if not self.nvcc:
            return None
        path = self.nvcc
        # The nvcc on the PATH is often a script that calls the real one, or another such script.
        for _ in range(_WRAPPERS_FOLLOWED):
            with open(path, "rb") as file:
                start = file.read(4096)
            called = re.findall(rb"/[^\s\"']*/bin/nvcc\b", start) if start.startswith(b"#!") else []
            path = next(filter(None, map(find_program, map(os.fsdecode, called))), path)
        return os.path.dirname(os.path.dirname(os.path.realpath(path)))

    def defect(self) -> str | None:
        """Says why its nvcc cannot work."""
        if not (home := self.home()) or "/nvidia/" not in home:
            return None
        from opkiln._gpu.cuda.wheels import defect_of

        return defect_of(home)

    def version(self) -> str | None:
        if not (home := self.home()):
            return None
        for folder in ("include", "targets/x86_64-linux/include", "targets/sbsa-linux/include"):
            try:
                with open(f"{home}/{folder}/cuda_runtime_api.h", "rb") as file:
                    found = re.search(rb"#define CUDART_VERSION +(\d+)", file.read(20_000))
            except OSError:
                continue
            if found:
                return f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
        return None


def places(chosen: Sequence[str] = ()) -> Iterator[Place]:
    """Yields everywhere that a toolkit is looked for, in order. `chosen` is as a style's `gpu_compiler`."""
    named = [(chosen[0], *split_launcher(chosen[1:]))] if chosen else []
    for variable, launcher, words in (*named, ("CUDACXX", *words_of("CUDACXX"))):
        if words and not _is_clang(words[0]):
            yield Place(variable, words[0], find_program(words[0]), True, launcher, tuple(words[1:]))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Place(variable, home, find_program(f"{home}/bin/nvcc"), explicit=True)
    wheels = (f"{folder or '.'}/nvidia/cu{major}/bin/nvcc" for major in _PIP_MAJORS for folder in sys.path)
    yield Place("pip", "nvidia-cuda-nvcc", next(filter(None, map(find_program, wheels)), None))
    prefix = os.environ.get("CONDA_PREFIX", sys.prefix)
    yield Place("conda", prefix, find_program(f"{prefix}/bin/nvcc"))
    yield Place("PATH", "nvcc", find_program("nvcc"))
    yield Place("usual folder", USUAL_HOME, find_program(f"{USUAL_HOME}/bin/nvcc"))


def chosen_clang() -> Command | None:
    """Returns the clang that CUDACXX names, if it names one."""
    words = words_of("CUDACXX")[1]
    if not (words and _is_clang(words[0])):
        return None
    return Command("CUDACXX", (), words[0], find_program(words[0]), tuple(words[1:]))


def _is_clang(program: str) -> bool:
    return "clang" in os.path.basename(program)


def find_toolkit(
    framework: str, wanted: str | None, chosen: Sequence[str] = ()
) -> tuple[Command, str | None]:
    """Returns nvcc and the toolkit's folder. One that the user named wins; else one that suits the framework."""
    complaints: list[str] = []
    mismatch = None
    for place in places(chosen):
        if not place.nvcc:
            if place.explicit:
                complaints.append(f"{place.source} is {place.sought}, but there is no nvcc there.")
            continue
        if defect := place.defect():
            complaints.append(f"{defect}.")
            continue
        version = place.version() if wanted else None
        if wanted and version and version.partition(".")[0] != wanted.partition(".")[0]:
            mismatch = mismatch or mismatch_message(place.nvcc, version, framework, wanted)
            if place.explicit:
                break
            continue
        for complaint in complaints:
            warn_once(f"{complaint} Using {place.nvcc}.")
        launcher = place.launcher or tuple(read("OPKILN_LAUNCHER"))
        if {"distcc", "icecc"}.intersection(map(os.path.basename, launcher)):  # they lack CUDA
            launcher = ()
        return Command("CUDACXX", launcher, place.sought, place.nvcc, place.arguments), place.home()
    absent = (
        "no CUDA toolkit was found in CUDACXX, CUDA_HOME, NVIDIA's pip wheels, conda, the PATH or "
        f"{USUAL_HOME}. Install one (opkiln's `cuda` extra is the quickest), or set CUDA_HOME."
    )
    obstacle = " ".join([*complaints, mismatch or absent])
    return Command("CUDACXX", launcher=(), asked=None, program=None, arguments=(), obstacle=obstacle), None


def find_library(name: str, major: str) -> str | None:
    """Returns the path of one of CUDA's libraries, such as libcublas.so.13, in a wheel or a toolkit."""
    from opkiln._gpu.cuda import wheels

    homes = filter(None, (place.home() for place in places()))
    folders = [
        *wheels.folders(major, "lib"),
        *(f"{home}/{lib}" for home in homes for lib in ("lib64", "lib")),
    ]
    return next(filter(os.path.isfile, (f"{folder}/{name}" for folder in folders)), None)


def mismatch_message(nvcc: str, version: str, framework: str, wanted: str) -> str:
    major = wanted.partition(".")[0]
    return (
        f"{nvcc} is of CUDA {version}, but {framework} is built for CUDA {wanted}. "
        f"Set CUDA_HOME to a {major}.x toolkit, or install a {framework} for CUDA {version.partition('.')[0]}."
    )
