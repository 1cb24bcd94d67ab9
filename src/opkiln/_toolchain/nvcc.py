"""Asks nvcc what it is, and spells flags as it wants them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._errors import BuildError, UnavailableError
from opkiln._toolchain.commands import Command
from opkiln._toolchain.compiler import Compiler, run_probe
from opkiln._toolchain.flags import INCLUDE_OPTIONS, split_options, values_of, without_dependency_output

_STEPS = ("bin/cudafe++", "bin/ptxas", "bin/fatbinary", "bin/nvlink", "nvvm/bin/cicc")
# A family's version macro; host_config.h's test of it; how far the number there is above the newest allowed.
_HOST_LIMITS = {
    "gcc": (r"__GNUC__ (\d+)", r"#if __GNUC__ > (\d+)\n", 0),
    "clang": (r"__clang_major__ (\d+)", r"#if \(__clang_major__ >= (\d+)\)", 1),
}
_SHELL_WOULD_READ = re.compile(r'[`"\\\n]|\$[\w({]')


class Toolkit(NamedTuple):
    version: str
    home: str
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]
    architectures: tuple[int, ...]


def offer_of(command: Command, cwd: str, environment: Mapping[str, str]) -> tuple[tuple[int, ...], str]:
    """The architectures that this nvcc builds for, and its version."""
    nvcc = command.require()[0]
    try:
        banner, listing = (
            run_probe([nvcc, flag], cwd, environment)[0] for flag in ("--version", "--list-gpu-arch")
        )
    except BuildError:
        banner = listing = ""
    if not (version := re.search(r"release (\d+\.\d+)", banner)):
        raise UnavailableError(
            f"{nvcc} does not answer as nvcc would. Set CUDACXX or CUDA_HOME to a CUDA toolkit's."
        )
    return tuple(sorted(set(map(int, re.findall(r"compute_(\d+)", listing))))), version[1]


def probe_toolkit(command: Command, host: Compiler, cwd: str, environment: Mapping[str, str]) -> Toolkit:
    words = command.require()
    architectures, version = offer_of(command, cwd, environment)
    steps = run_probe([words[0], "-ccbin", host.words[0], "--dryrun", "-c", "x.cu"], cwd, environment)[1]
    settings = dict(re.findall(r"(?m)^#\$ (\w+)=(.*)$", steps))
    home = os.path.dirname(settings["_HERE_"])
    includes = re.findall(
        r'"(?:-I)?(/[^"]*)"', settings.get("INCLUDES", "") + settings.get("SYSTEM_INCLUDES", "")
    )
    # NVIDIA's wheels have lib/ where their nvcc says lib64/.
    libraries = [*re.findall(r'"-L([^"]*)"', settings.get("LIBRARIES", "")), f"{home}/lib"]
    return Toolkit(
        version,
        home,
        tuple(filter(os.path.isdir, includes)),
        tuple(sorted(filter(os.path.isdir, libraries), key=lambda folder: folder.endswith("stubs"))),
        architectures,
    )


def as_compiler(
    command: Command, toolkit: Toolkit, host: Compiler, flags: Sequence[str], cwd: str
) -> Compiler:
    """`host` is the C++ compiler, probed with the same include folders."""
    words = without_dependency_output(command.require())
    if not any("ccbin" in flag or "compiler-bindir" in flag for flag in flags):
        if not any("allow-unsupported-compiler" in flag for flag in (*flags, *words, _injected_flags())):
            _require_supported(host, toolkit)
        words += ["-ccbin", host.words[0], *for_host(host.words[1:])]
    real = f"{toolkit.home}/bin/nvcc"
    tools = [path for step in _STEPS if os.path.isfile(path := f"{toolkit.home}/{step}")]
    own = [os.path.join(cwd, folder) for folder in values_of(flags, INCLUDE_OPTIONS)]
    return host._replace(
        launcher=command.launcher,
        words=tuple(words),
        family="nvcc",
        omits_system_headers=False,
        version=f"nvcc {toolkit.version} with {host.version}",
        drivers={**host.drivers, "<CUDACXX>": words[0], **({real: real} if os.path.isfile(real) else {})},
        tools={**host.tools, **{path: path for path in tools}},
        include_dirs=tuple(dict.fromkeys((*own, *toolkit.include_dirs, *host.include_dirs))),
    )


def for_host(flags: Iterable[str]) -> list[str]:
    """nvcc splits these at commas, and then hands them to a shell."""
    return [word for flag in flags for word in ("-Xcompiler", re.sub(r"[^\w/.=+:-]", _escaped, flag))]


def with_paths_kept(flags: Iterable[str]) -> list[str]:
    """nvcc splits a path at commas and mangles an apostrophe, so such a folder goes past it to the host."""
    words = []
    for option, value in split_options(flags, ("-I", "-isystem", "-include")):
        if not option or not value.startswith("/") or not re.search("[,']", value):
            words += [option, value] if option else [value]
        else:
            words += [option, f'"{value}"'] if option == "-include" else for_host([option + value])
    return words


def require_plain_paths(paths: Iterable[str]) -> None:
    for path in paths:
        if found := _SHELL_WOULD_READ.search(path):
            raise UnavailableError(
                f"nvcc hands paths to a shell, which would act on the {found[0][0]!r} in {path}. "
                "Move or rename that folder."
            )


def architecture_flags(codes: Iterable[str]) -> list[str]:
    return [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]


def _escaped(character: re.Match[str]) -> str:
    # One backslash is for nvcc's own list syntax, and what it leaves is for the shell.
    return "\\," if character[0] == "," else f"\\\\{character[0]}"


def _injected_flags() -> str:
    return " ".join(os.environ.get(f"NVCC_{where}_FLAGS", "") for where in ("PREPEND", "APPEND"))


def _require_supported(host: Compiler, toolkit: Toolkit) -> None:
    own_pattern, limit_pattern, excess = _HOST_LIMITS[host.family]
    configs = [
        path for folder in toolkit.include_dirs if (path := Path(folder, "crt/host_config.h")).is_file()
    ]
    own = re.search(f"#define {own_pattern}", host.macros)
    limit = configs and re.search(limit_pattern, configs[0].read_text(errors="replace"))
    if own and limit and int(own[1]) > (newest := int(limit[1]) - excess):
        raise UnavailableError(
            f"nvcc {toolkit.version} takes {host.family} up to version {newest}, but {host.words[0]} is "
            f"{host.version}. Set CXX to an older compiler, or use a newer CUDA toolkit."
        )
