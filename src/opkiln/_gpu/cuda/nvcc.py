"""Asks nvcc what it is, and which host compilers it takes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._base.errors import BuildError, UnavailableError
from opkiln._gpu.cuda import wheels
from opkiln._gpu.cuda.arguments import for_host, host_in, injected_flags
from opkiln._platform import find_program
from opkiln._toolchain.commands import Command
from opkiln._toolchain.compiler import Compiler, run_probe
from opkiln._toolchain.flags import INCLUDE_OPTIONS, values_of, without_dependency_output

_STEPS = ("bin/cudafe++", "bin/ptxas", "bin/fatbinary", "bin/nvlink", "nvvm/bin/cicc")
# A family's version macro; host_config.h's test of it; how far the number there is above the newest allowed.
_HOST_LIMITS = {
    "gcc": (r"__GNUC__ (\d+)", r"#if __GNUC__ > (\d+)\n", 0),
    "clang": (r"__clang_major__ (\d+)", r"#if \(__clang_major__ >= (\d+)\)", 1),
}


class Installation(NamedTuple):
    version: str
    home: str
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]
    architectures: tuple[int, ...]
    wheel_include_dirs: tuple[str, ...]
    wheel_libraries: Mapping[str, str]
    """The libraries of NVIDIA's wheels that the toolkit does not offer to -l, by the name that it looks for."""


def offer_of(command: Command, cwd: str, environment: Mapping[str, str]) -> tuple[tuple[int, ...], str]:
    """Returns the architectures that this nvcc builds for, and its version."""
    nvcc = command.require()[0]
    try:
        banner, listing = (
            run_probe([nvcc, flag], cwd, environment)[0] for flag in ("--version", "--list-gpu-arch")
        )
    except BuildError:
        banner = listing = ""
    if not (version := re.search(r"release (\d+\.\d+)", banner)) or "compute_" not in listing:
        raise UnavailableError(
            f"{nvcc} does not answer as nvcc would. Set CUDACXX or CUDA_HOME to a CUDA toolkit's."
        )
    return tuple(sorted(set(map(int, re.findall(r"compute_(\d+)", listing))))), version[1]


def probe_installation(command: Command, host: str, cwd: str, environment: Mapping[str, str]) -> Installation:
    words = command.require()
    architectures, version = offer_of(command, cwd, environment)
    steps = run_probe([words[0], "-ccbin", host, "--dryrun", "-c", "x.cu"], cwd, environment)[1]
    settings = dict(re.findall(r"(?m)^#\$ (\w+)=(.*)$", steps))
    home = os.path.dirname(settings["_HERE_"])
    includes = re.findall(
        r'"(?:-I)?(/[^"]*)"', settings.get("INCLUDES", "") + settings.get("SYSTEM_INCLUDES", "")
    )
    # NVIDIA's wheels have lib/ where their nvcc says lib64/.
    libraries = [*re.findall(r'"-L([^"]*)"', settings.get("LIBRARIES", "")), f"{home}/lib"]
    library_dirs = sorted(filter(os.path.isdir, libraries), key=lambda folder: folder.endswith("stubs"))
    major, own = version.partition(".")[0], set(map(os.path.realpath, includes))
    return Installation(
        version,
        home,
        tuple(filter(os.path.isdir, includes)),
        tuple(library_dirs),
        architectures,
        tuple(folder for folder in wheels.folders(major, "include") if os.path.realpath(folder) not in own),
        {
            name: path
            for name, path in wheels.libraries(major).items()
            if not any(os.path.exists(f"{folder}/{name}") for folder in library_dirs)
        },
    )


def as_compiler(
    command: Command, toolkit: Installation, host: Compiler, flags: Sequence[str], cwd: str
) -> Compiler:
    """Describes nvcc as a compiler. `host` is the C++ compiler, probed with the same include folders."""
    words = without_dependency_output(command.require())
    if not host_in([*words, *flags]):
        words += ["-ccbin", host.argv[0], *for_host(host.argv[1:])]
    real = f"{toolkit.home}/bin/nvcc"
    tools = [path for step in _STEPS if os.path.isfile(path := f"{toolkit.home}/{step}")]
    own = [os.path.join(cwd, folder) for folder in values_of(flags, INCLUDE_OPTIONS)]
    return host._replace(
        launcher=command.launcher,
        argv=tuple(words),
        family="nvcc",
        omits_system_headers=False,
        version=f"nvcc {toolkit.version} with {host.version}",
        drivers={**host.drivers, "<CUDACXX>": words[0], **({real: real} if os.path.isfile(real) else {})},
        tools={**host.tools, **{path: path for path in tools}},
        include_dirs=tuple(dict.fromkeys((*own, *toolkit.include_dirs, *host.include_dirs))),
    )


def with_nvvm(toolkit: Installation, folder: str) -> str | None:
    """Returns an nvcc in a mended copy of the toolkit, made of links, or None if there is nothing to mend.

    NVIDIA's wheels have libnvvm where -dlto does not look.
    """
    home, copy = Path(toolkit.home), Path(folder)
    if (home / "nvvm/lib64/libnvvm.so").exists() or not (found := sorted(home.glob("lib/libnvvm.so*"))):
        return None
    (copy / "bin").mkdir()
    (copy / "nvvm/lib64").mkdir(parents=True)
    (copy / "nvvm/lib64/libnvvm.so").symlink_to(found[0])
    for path in (*home.iterdir(), *home.glob("bin/*"), *home.glob("nvvm/*")):
        if not (link := copy / path.relative_to(home)).exists():
            link.symlink_to(path)
    return f"{folder}/bin/nvcc"


def older_host(host: Compiler, toolkit: Installation, flags: Sequence[str], may_choose: bool) -> str | None:
    """Returns the name of a compiler to use in place of one that nvcc rejects. Raises if there is none."""
    if any("allow-unsupported-compiler" in flag for flag in (*flags, injected_flags())):
        return None
    own_pattern, limit_pattern, excess = _HOST_LIMITS[host.family]
    configs = [
        path for folder in toolkit.include_dirs if (path := Path(folder, "crt/host_config.h")).is_file()
    ]
    own = re.search(f"#define {own_pattern}", host.macros)
    limit = configs and re.search(limit_pattern, configs[0].read_text(errors="replace"))
    if own and limit and int(own[1]) > (newest := int(limit[1]) - excess):
        names = (f"{'g++' if host.family == 'gcc' else 'clang++'}-{major}" for major in range(newest, 6, -1))
        if (older := next(filter(find_program, names), None)) and may_choose:
            return older
        raise UnavailableError(
            f"nvcc {toolkit.version} takes {host.family} up to version {newest}, but {host.argv[0]} is "
            f"{host.version}. Set CXX to an older compiler, or use a newer CUDA toolkit."
            + (f" {older} is installed: NVCC_CCBIN={older} gives it to nvcc alone." if older else "")
        )
    return None
