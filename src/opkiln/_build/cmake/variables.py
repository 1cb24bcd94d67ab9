"""What a CMake project is told of this environment. docs/cmake.md lists it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from opkiln._build import plan
from opkiln._build.requirements import cmake_tool
from opkiln._build.workshop import Workshop
from opkiln._cache import digest

_CMAKE_NAMES = {"c": "C", "c++": "CXX"}


def handed_in(shop: Workshop) -> dict[str, str]:
    job = shop.job
    variables = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": cmake_tool("ninja"),
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "CMAKE_BUILD_RPATH": "$ORIGIN",
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "OPKILN_EXTENSION_NAME": job.request.name,
        "OPKILN_INCLUDE_DIRS": ";".join(plan.fixed_include_dirs(job)),
        "OPKILN_LINK_FLAGS": ";".join(job.framework.link_flags(job.request)),
        "PYBIND11_FINDPYTHON": "ON",
        **dict.fromkeys(("Python_EXECUTABLE", "Python3_EXECUTABLE", "PYTHON_EXECUTABLE"), sys.executable),
        **job.framework.cmake_variables(),
    }
    if (spec := find_spec("pybind11")) and spec.origin:
        variables["pybind11_DIR"] = os.path.join(os.path.dirname(spec.origin), "share", "cmake", "pybind11")
    for language, name in _CMAKE_NAMES.items():
        variables[f"CMAKE_{name}_COMPILER"] = ";".join(shop.compilers[language].words)
        variables[f"CMAKE_{name}_COMPILER_LAUNCHER"] = ";".join(shop.compilers[language].launcher)
    return variables


def flag_environment(shop: Workshop, tree: str) -> dict[str, str]:
    """CMake hands flags to a shell, so they go in response files, where the user's text stays text."""
    job = shop.job
    shown = plan.prefix_maps(plan.shown_folders(job) | {tree: "build"})
    includes = [f"-I{job.request.path(folder)}" for folder in job.request.include_dirs]
    # CMake puts these before the objects, where a library would be dropped as unneeded.
    linking = ["-Wl,--push-state,--no-as-needed", *plan.declared_link_flags(job), "-Wl,--pop-state"]
    words = {"LDFLAGS": ["-Wl,-Bsymbolic-functions", *linking]}
    for language, name in _CMAKE_NAMES.items():
        words[f"{name}FLAGS"] = [
            *plan.family_flags(shop.compilers[language].family, language),
            *(*shown, *includes, *job.flag_variables["CPPFLAGS"], *job.flag_variables[f"{name}FLAGS"]),
            *plan.declared_flags(job, language),
        ]
    return {variable: _response_file(tree, listed) for variable, listed in words.items()}


def _response_file(tree: str, words: Sequence[str]) -> str:
    # Named by content, so that ninja sees a changed command.
    path = os.path.join(tree, f"{digest.of_value(words)}.rsp")
    with open(path, "wb") as file:
        file.writelines(os.fsencode(re.sub(r"""[\s\\'"]""", r"\\\g<0>", word) + "\n") for word in words)
    return shlex.quote(f"@{path}")
