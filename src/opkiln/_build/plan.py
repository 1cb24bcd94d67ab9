"""The flags for a job. Pure: nothing here runs or reads anything."""

from __future__ import annotations

import sysconfig
from collections.abc import Sequence

from opkiln._job import Job

# The linker must hear of these too. -ffast-math is not among them: it would change the whole process.
_ALSO_FOR_LINKING = (
    "-fopenmp", "-pthread", "-fsanitize", "-fno-sanitize", "-flto", "--coverage", "-fprofile-arcs",
    "-fprofile-generate", "-fprofile-instr-generate", "-stdlib=", "--sysroot=", "--gcc-toolchain=",
)  # fmt: skip


def python_include_dirs() -> list[str]:
    paths = sysconfig.get_paths("posix_prefix")
    return list(dict.fromkeys((paths["include"], paths["platinclude"])))


def fixed_include_dirs(job: Job) -> list[str]:
    """Their files count as the framework's and Python's identity."""
    return [*job.framework.include_dirs(), *(python_include_dirs() if job.framework.uses_python else ())]


def compile_flags(job: Job, language: str) -> list[str]:
    """Defaults, then the environment's flags, then the declaration's, so that the later win."""
    request, variables = job.request, job.flag_variables
    flags = ["-fPIC", *(["-O3"] if request.tuned else []), *job.framework.compile_flags(request, language)]
    if request.inline and request.tuned:
        flags += ["-iquote", request.root]
    flags += [f"-I{request.path(folder)}" for folder in request.include_dirs]
    flags += [word for folder in fixed_include_dirs(job) for word in ("-isystem", folder)]
    flags += [*variables["CPPFLAGS"], *variables["CFLAGS" if language == "c" else "CXXFLAGS"]]
    return [*flags, *declared_flags(job, language)]


def declared_flags(job: Job, language: str) -> list[str]:
    request = job.request
    flags = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in request.defines]
    flags += ["-fopenmp"] if request.openmp else []
    return [*flags, *request.cflags, *(request.cxxflags if language != "c" else ())]


def family_flags(family: str, language: str) -> list[str]:
    if family != "gcc":
        return []
    # Resolved links would hide a link that is pointed elsewhere later.
    flags = ["-fno-canonical-system-headers"]
    # Otherwise a rebuilt library would read the static variables of the one that it replaces.
    return flags if language == "c" else [*flags, "-fno-gnu-unique"]


def prefix_maps(folders: dict[str, str]) -> list[str]:
    """Keeps folders out of __FILE__ and debug information. `folders` maps a folder to what is shown."""
    return [f"-ffile-prefix-map={folder}={folders[folder]}" for folder in sorted(folders, key=len)]


def shown_folders(job: Job) -> dict[str, str]:
    names = {"root": ".", "framework": job.framework.name}
    return {folder: names.get(label, label) for label, folder in job.anchors.folders.items() if folder}


def link_flags(job: Job, objects: Sequence[str]) -> list[str]:
    request = job.request
    compiled_with = [flag for language in job.commands for flag in compile_flags(job, language)]
    flags = [] if request.executable else ["-shared"]
    if request.tuned and not request.executable:
        # The library's own symbols win over equal names elsewhere in the process, such as libc's `step`.
        flags.append("-Wl,-Bsymbolic")
    flags += dict.fromkeys(flag for flag in compiled_with if flag.startswith(_ALSO_FOR_LINKING))
    return [*flags, *objects, *declared_link_flags(job), *job.framework.link_flags(request), "-lm"]


def declared_link_flags(job: Job) -> list[str]:
    request = job.request
    flags = [*job.flag_variables["LDFLAGS"], *request.ldflags]
    for folder in map(request.path, request.library_dirs):
        flags += [f"-L{folder}", *(["-Xlinker", "-rpath", "-Xlinker", folder] if request.tuned else [])]
    return [*flags, *(f"-l{name}" for name in request.libraries)]
