"""The request that every way in produces."""

from __future__ import annotations

import os

from opkiln._records import NamedTuple

FRAMEWORKS = ("torch", "jax", "paddle", "portable", "ctypes")
LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "cuda"}


class CMakeProject(NamedTuple):
    source_dir: str
    target: str
    options: tuple[tuple[str, str], ...] = ()


class Package(NamedTuple):
    """The opkiln.toml that a request came from."""

    file: str
    conflicts: tuple[str, ...] = ()


class Request(NamedTuple):
    """What to build. Relative paths start at `root`."""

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
    tuned: bool = True
    """False keeps the defaults of the framework's own builder: no -O3, no globs, no run paths."""
    c_as_cxx: bool = False
    executable: bool = False
    links_framework: bool = True
    device_link_flags: tuple[str, ...] = ()
    for_wheel: bool = False
    """It will run on other machines, from a folder that is not known yet."""
    as_for_cpu: str | None = None
    """A CPU level: choose among `cpu_variants` as a CPU of that level would."""

    def path(self, declared: str) -> str:
        return self.root if declared == "." else os.path.join(self.root, declared)

    def language(self, source: str) -> str:
        language = LANGUAGES.get(os.path.splitext(source)[1], "c++")
        return "c++" if language == "c" and self.c_as_cxx else language
