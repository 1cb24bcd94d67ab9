"""The request that every way in produces."""

from __future__ import annotations

import os
from typing import Any

from opkiln._base.graph import walk
from opkiln._base.namedtuple import NamedTuple
from opkiln._spec.outside import INSTALLED, index_key, split_installed

FRAMEWORKS = ("torch", "jax", "paddle", "portable", "ctypes", "python")
ASSEMBLY = {".S": "assembler-with-cpp", ".sx": "assembler-with-cpp", ".s": "assembler"}
"""It is compiled with the compiler and flags of C."""
HIP = ".hip"
GPU_SOURCES = (".cu", HIP)
LANGUAGES = {
    ".c": "c",
    **dict.fromkeys((".cc", ".cpp", ".cxx", ".c++", ".cp", ".C", ".CC", ".CPP", ".CXX"), "c++"),
    **dict.fromkeys(GPU_SOURCES, "cuda"),
    **dict.fromkeys(ASSEMBLY, "c"),
}


class CMakeProject(NamedTuple):
    source_dir: str
    target: str
    options: tuple[tuple[str, str], ...] = ()


class Package(NamedTuple):
    """The opkiln.toml that a request came from."""

    file: str
    conflicts: tuple[str, ...] = ()
    copies: tuple[tuple[str, str], ...] = ()
    """In a wheel: each declared path that leads out of the package, and the copy that stands for it."""


class Style(NamedTuple):
    """How `opkiln.compat` departs from opkiln's way of building, to match a framework's own builder."""

    opkiln_defaults: bool = True
    """False leaves out -O3, globs and run paths."""
    c_as_cxx: bool = False
    executable: bool = False
    links_framework: bool = True
    device_link_flags: tuple[str, ...] = ()
    last_ldflags: tuple[str, ...] = ()
    """They follow the libraries."""
    framework_cudaflags: tuple[str, ...] | None = None
    """In place of the framework's usual flags for GPU sources."""
    gpu_compiler: tuple[str, ...] = ()
    """The variable that names it, and its command, where the program has chosen one."""


class Audience(NamedTuple):
    """The machines that a library is for, where that is not this one."""

    wheel: bool = False
    """It will run on other machines, from a folder that is not known yet."""
    cpu_level: str | None = None
    """Choose among `cpu_variants` as a CPU of this level would."""
    recorded: bool = False
    """It is for a recorded run, whose GPUs `cuda_archs` lists."""
    platform: str | None = None
    """The value of OPKILN_TARGET, for a wheel."""
    vendor: str | None = None
    """Whose GPUs a wheel's library is for: "cuda" or "rocm"."""


class _Fields(NamedTuple):
    """Pickles hold these by position, so a new one goes last and has a default."""

    name: str
    framework: str
    root: str
    sources: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    defines: tuple[tuple[str, str | None], ...] = ()
    cflags: tuple[str, ...] = ()
    cxxflags: tuple[str, ...] = ()
    cudaflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    openmp: bool = False
    cuda: str | None = None
    """None: required if there turn out to be CUDA sources."""
    cuda_archs: tuple[str, ...] = ()
    cpu_variants: tuple[str, ...] = ()
    cmake: CMakeProject | None = None
    library: str | None = None
    depends: tuple[Request, ...] = ()
    public_headers: tuple[str, ...] = ()

    # No declaration can set the rest.
    inline: tuple[tuple[str, str], ...] = ()
    """Sources given as strings: file name and code."""
    package: Package | None = None
    family: str | None = None
    """For a sibling with public headers, the name that its export macro has."""
    style: Style = Style()
    audience: Audience = Audience()


class Request(_Fields):
    """What to build, as it was declared. Relative paths start at `root`."""

    __slots__ = ()

    def __new__(cls, *values: Any, **named: Any) -> Request:
        # A pickle of the first release has seven flags in place of `style` and `audience`, all at their defaults.
        if values[23:] == (True, False, False, True, (), False, None):
            values = values[:23]
        return super().__new__(cls, *values, **named)

    def with_style(self, **changes: Any) -> Request:
        return self._replace(style=self.style._replace(**changes))

    def with_dependencies(self) -> list[Request]:
        """Returns all that it depends on, each once and after its own dependencies, and last itself."""
        return walk([self], lambda request: request.depends)

    def replaced_throughout(self, **changes: Any) -> Request:
        """Returns a copy with these changes in it, and in all that it depends on."""
        copies: dict[int, Request] = {}
        for each in self.with_dependencies():
            copies[id(each)] = each._replace(
                depends=tuple(copies[id(other)] for other in each.depends), **changes
            )
        return copies[id(self)]

    def flattened(self) -> tuple[object, ...]:
        """Returns a value that is equal for equal requests, and compares without following every path."""
        numbers: dict[int, int] = {}
        distinct: dict[object, int] = {}
        for each in self.with_dependencies():
            flat = (each._replace(depends=()), *(numbers[id(other)] for other in each.depends))
            numbers[id(each)] = distinct.setdefault(flat, len(distinct))
        return tuple(distinct)

    def path(self, declared: str) -> str:
        folder, rest = self.start_of(declared)
        return folder if rest == "." else os.path.join(folder, rest)

    def start_of(self, declared: str) -> tuple[str, str]:
        """Returns the folder where a declared path or pattern starts, and the way from there."""
        if self.package and self.package.copies:
            home = os.path.dirname(self.package.file)
            if copy := dict(self.package.copies).get(index_key(declared, self.root, home)):
                return home, copy
        if declared.startswith(INSTALLED) and not os.path.exists(f"{self.root}/{declared.partition('/')[0]}"):
            return split_installed(declared)
        return self.root, declared

    def language(self, source: str) -> str:
        language = LANGUAGES.get(os.path.splitext(source)[1], "c++")
        return "c++" if language == "c" and self.style.c_as_cxx else language
