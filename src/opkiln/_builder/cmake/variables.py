"""What a CMake project is told of this environment. docs/cmake.md lists it."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from opkiln import _platform
from opkiln._builder import plan
from opkiln._builder.context import BuildContext
from opkiln._builder.requirements import cmake_tool
from opkiln._cache import digest
from opkiln._gpu.protocols import CMakeToolkit

_CMAKE_NAMES = {"c": "C", "c++": "CXX"}


def handed_in(context: BuildContext, tree: str, cxx_launcher: Sequence[str]) -> dict[str, str]:
    """Returns the CMake variables that opkiln sets for every project."""
    target = context.target
    variables = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_MAKE_PROGRAM": cmake_tool("ninja"),
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "CMAKE_BUILD_RPATH": _platform.linker().OWN_FOLDER,
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # opkiln configures before each build, and ninja would go by file times.
        "CMAKE_SUPPRESS_REGENERATION": "ON",
        "OPKILN_EXTENSION_NAME": target.request.name,
        "OPKILN_INCLUDE_DIRS": ";".join(plan.fixed_include_dirs(target)),
        "OPKILN_LINK_FLAGS": ";".join(target.framework.link_flags(target.request)),
        "PYBIND11_FINDPYTHON": "ON",
        **dict.fromkeys(("Python_EXECUTABLE", "Python3_EXECUTABLE", "PYTHON_EXECUTABLE"), sys.executable),
        **target.framework.cmake_variables(),
        "OPKILN_WITH_CUDA": "ON" if context.toolkit else "OFF",
        **(
            context.toolkit.cmake_variables(context.compilers["cuda"], context.flags["cuda"])
            if isinstance(context.toolkit, CMakeToolkit)
            else {}
        ),
        **_library_variables(context, tree),
    }
    if target.request.audience.wheel:
        variables |= {
            "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
            "CMAKE_INSTALL_RPATH": _platform.linker().OWN_FOLDER,
        }
    if (spec := find_spec("pybind11")) and spec.origin:
        variables["pybind11_DIR"] = os.path.join(os.path.dirname(spec.origin), "share", "cmake", "pybind11")
    for language, name in _CMAKE_NAMES.items():
        variables[f"CMAKE_{name}_COMPILER"] = ";".join(context.compilers[language].argv)
        variables[f"CMAKE_{name}_COMPILER_LAUNCHER"] = ";".join(context.compilers[language].launcher)
    if cxx_launcher:
        variables["CMAKE_CXX_COMPILER_LAUNCHER"] = ";".join(cxx_launcher)
    return variables


def flag_environment(context: BuildContext, tree: str) -> dict[str, str]:
    """Returns the environment variables that give CMake the flags.

    CMake hands flags to a shell, so they go in response files, where the user's text stays text.
    """
    target = context.target
    shown = plan.prefix_maps(plan.shown_folders(target) | {tree: "build"})
    linking = _platform.linker().split_libraries(context.plan.own_link_flags())[1]
    linking += [f"-L{folder}" for folder in context.plan.library_dirs()]
    words = {"LDFLAGS": [_platform.linker().OWN_FUNCTIONS_FIRST, *linking]}
    for language, name in _CMAKE_NAMES.items():
        family = plan.family_flags(context.compilers[language].family, language)
        words[f"{name}FLAGS"] = [*family, *shown, *context.plan.own_flags(language)]
    environment = {variable: _response_file(tree, listed) for variable, listed in words.items()}
    if isinstance(context.toolkit, CMakeToolkit):
        host = [*plan.family_flags(context.compilers["cuda"].host_family, "c++"), *shown]
        environment |= context.toolkit.cmake_environment(
            context.plan.own_flags("cuda"), host, context.plan.library_dirs()
        )
    return environment


def _library_variables(context: BuildContext, tree: str) -> dict[str, str]:
    """Returns the CMake variables that link the libraries.

    They stay out of LDFLAGS, since one that needs Python cannot be linked into CMake's trial programs.
    """
    variables, linker = {}, _platform.linker()
    if libraries := linker.split_libraries(context.plan.own_link_flags())[0]:
        # CMake puts these before the objects, where a shared library would be dropped as unneeded.
        forced = _response_file(tree, linker.linked(libraries, always=True))
        variables = {f"CMAKE_{kind}_LINKER_FLAGS_INIT": forced for kind in ("SHARED", "MODULE")}
    if names := [f"-l{name}" for name in context.target.request.libraries]:
        # A static library counts only after the objects.
        last = _response_file(tree, linker.linked(names, always=False))
        variables |= {f"CMAKE_{name}_STANDARD_LIBRARIES": last for name in _CMAKE_NAMES.values()}
    return variables


def _response_file(tree: str, words: Sequence[str]) -> str:
    """Writes `words` to a response file, and returns the argument that names it, quoted for a shell."""
    # Named by content, so that ninja sees a changed command.
    path = os.path.join(tree, f"{digest.of_value(words)}.rsp")
    with open(path, "wb") as file:
        file.writelines(os.fsencode(re.sub(r"""[\s\\'"]""", r"\\\g<0>", word) + "\n") for word in words)
    return f"@{shlex.quote(path)}"  # CMake strips quotes that enclose the whole value of a -D
