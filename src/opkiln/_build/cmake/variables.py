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
from opkiln._spec.targets import split_code
from opkiln._toolchain import flags, nvcc

_CMAKE_NAMES = {"c": "C", "c++": "CXX"}
# A library, or a flag that says how the libraries after it are linked.
_ABOUT_LIBRARIES = re.compile(
    r"(^|[,\s])(-l|--library=|-B(static|dynamic)|--(push|pop)-state|--(no-)?(as-needed|whole-archive)|--(start|end)-group)"
    r"|^(-Wl,|-Xlinker )?[^-].*\.(a|so[.\d]*)$"
)


def handed_in(shop: Workshop, tree: str) -> dict[str, str]:
    job = shop.job
    variables = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_MAKE_PROGRAM": cmake_tool("ninja"),
        "CMAKE_POSITION_INDEPENDENT_CODE": "ON",
        "CMAKE_BUILD_RPATH": "$ORIGIN",
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # opkiln configures before each build, and ninja would go by file times.
        "CMAKE_SUPPRESS_REGENERATION": "ON",
        "OPKILN_EXTENSION_NAME": job.request.name,
        "OPKILN_INCLUDE_DIRS": ";".join(plan.fixed_include_dirs(job)),
        "OPKILN_LINK_FLAGS": ";".join(job.framework.link_flags(job.request)),
        "PYBIND11_FINDPYTHON": "ON",
        **dict.fromkeys(("Python_EXECUTABLE", "Python3_EXECUTABLE", "PYTHON_EXECUTABLE"), sys.executable),
        **job.framework.cmake_variables(),
        **_cuda_variables(shop),
        **_library_variables(shop, tree),
    }
    if job.request.for_wheel:
        variables |= {"CMAKE_BUILD_WITH_INSTALL_RPATH": "ON", "CMAKE_INSTALL_RPATH": "$ORIGIN"}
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
    linking = _link_flags(shop, of_libraries=False)
    linking += [f"-L{folder}" for folder in shop.plan.library_dirs()]
    words = {"LDFLAGS": ["-Wl,-Bsymbolic-functions", *linking]}
    for language, name in _CMAKE_NAMES.items():
        family = plan.family_flags(shop.compilers[language].family, language)
        words[f"{name}FLAGS"] = [*family, *shown, *shop.plan.own_flags(language)]
    environment = {variable: _response_file(tree, listed) for variable, listed in words.items()}
    if shop.toolkit:
        # CMake adds the architectures itself, and nvcc's own response files have yet another syntax.
        own = [
            flag for flag in shop.plan.own_flags("cuda") if flag not in nvcc.architecture_flags(shop.codes)
        ]
        host = nvcc.for_host([*plan.family_flags(shop.compilers["cuda"].host_family, "c++"), *shown])
        folders = [f"-L{folder}" for folder in shop.plan.library_dirs()]  # for CMake's trial programs
        environment["CUDAFLAGS"] = shlex.join([*host, *own, *folders])
        # find_library and find_path look in these last.
        for name, found in (
            ("LIBRARY", shop.plan.library_dirs()),
            ("INCLUDE", shop.toolkit.wheel_include_dirs),
        ):
            variable = f"CMAKE_{name}_PATH"
            environment[variable] = ":".join(filter(None, [os.environ.get(variable), *found]))
    return environment


def _link_flags(shop: Workshop, of_libraries: bool) -> list[str]:
    groups = (
        [option, value] if option else [value]
        for option, value in flags.split_options(shop.plan.own_link_flags(), ("-Xlinker", "-l", "-L"))
    )
    return [
        word
        for group in groups
        if bool(_ABOUT_LIBRARIES.search(" ".join(group))) == of_libraries
        for word in group
    ]


def _library_variables(shop: Workshop, tree: str) -> dict[str, str]:
    """Libraries stay out of LDFLAGS, since one that needs Python cannot be linked into CMake's trial programs."""
    variables = {}
    if libraries := _link_flags(shop, of_libraries=True):
        # CMake puts these before the objects, where a shared library would be dropped as unneeded.
        forced = _response_file(tree, ["-Wl,--push-state,--no-as-needed", *libraries, "-Wl,--pop-state"])
        variables = {f"CMAKE_{kind}_LINKER_FLAGS_INIT": forced for kind in ("SHARED", "MODULE")}
    if names := [f"-l{name}" for name in shop.job.request.libraries]:
        # A static library counts only after the objects.
        last = _response_file(tree, ["-Wl,--push-state,--as-needed", *names, "-Wl,--pop-state"])
        variables |= {f"CMAKE_{name}_STANDARD_LIBRARIES": last for name in _CMAKE_NAMES.values()}
    return variables


def _cuda_variables(shop: Workshop) -> dict[str, str]:
    if not shop.toolkit:
        return {"OPKILN_WITH_CUDA": "OFF"}
    for_cmake, for_torch = [], []
    for is_ptx, (major, minor), suffix in map(split_code, shop.codes):
        for_cmake.append(f"{major}{minor}{suffix}-{'virtual' if is_ptx else 'real'}")
        for_torch.append(f"{major}.{minor}{suffix}{'+PTX' if is_ptx else ''}")
    return {
        "OPKILN_WITH_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": shop.compilers["cuda"].words[0],
        "CMAKE_CUDA_HOST_COMPILER": nvcc.host_in([*shop.compilers["cuda"].words, *shop.flags["cuda"]]) or "",
        "CMAKE_CUDA_ARCHITECTURES": ";".join(for_cmake) or "OFF",
        "CUDAToolkit_ROOT": shop.toolkit.home,
        # torch's CMake files heed these two alone.
        "CUDA_TOOLKIT_ROOT_DIR": shop.toolkit.home,
        "TORCH_CUDA_ARCH_LIST": " ".join(for_torch),
    }


def _response_file(tree: str, words: Sequence[str]) -> str:
    """Returns the argument that names it, quoted for a shell."""
    # Named by content, so that ninja sees a changed command.
    path = os.path.join(tree, f"{digest.of_value(words)}.rsp")
    with open(path, "wb") as file:
        file.writelines(os.fsencode(re.sub(r"""[\s\\'"]""", r"\\\g<0>", word) + "\n") for word in words)
    return f"@{shlex.quote(path)}"  # CMake strips quotes that enclose the whole value of a -D
