"""Reads and spells nvcc's arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from opkiln._base.errors import UnavailableError
from opkiln._toolchain.flags import split_options, values_of

_SHELL_WOULD_READ = re.compile(r'[`"\\\n]|\$[\w({]')


def for_nvcc_or_its_host(flags: Iterable[str]) -> list[str]:
    """Returns nvcc's flags without those that it hands to its device tools, such as `-Xptxas -O3`."""
    kept, remaining = [], iter(flags)
    for flag in remaining:
        if re.fullmatch(r"-X(?!compiler)\w+|--(?!compiler)\w+-options", flag):
            next(remaining, None)
        elif not flag.lstrip("-").startswith("Of"):  # --Ofast-compile is about device code
            kept.append(flag)
    return kept


def for_host(flags: Iterable[str]) -> list[str]:
    """Wraps flags in -Xcompiler, with escapes: nvcc splits them at commas, and then hands them to a shell."""
    return [word for flag in flags for word in ("-Xcompiler", re.sub(r"[^\w/.=+:-]", _escaped, flag))]


def with_paths_kept(flags: Iterable[str]) -> list[str]:
    """Protects paths that nvcc would split at a comma or mangle at an apostrophe. Such a folder goes to the host."""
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


def host_in(flags: Iterable[str]) -> str | None:
    """Returns the host compiler, or its folder, that the flags choose."""
    return next((value.lstrip("=") for value in values_of(flags, ("-ccbin", "--compiler-bindir"))), None)


def threads_in(flags: Sequence[str]) -> int | None:
    """Returns the count of a --threads among the flags or nvcc's variables. 0 stands for every core."""
    counts = re.findall(r"(?:^| )(?:--threads[ =]|-t[ =]?)(\d+)(?= |$)", " ".join([*flags, injected_flags()]))
    return int(counts[-1]) if counts else None


def targets_in(flags: Iterable[str]) -> list[str]:
    """Returns the flags that choose architectures, each as one word."""
    names = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
    return [f"{option}={value.lstrip('=')}" for option, value in split_options(flags, names) if option]


def architecture_flags(codes: Iterable[str]) -> list[str]:
    return [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]


def _escaped(character: re.Match[str]) -> str:
    # One backslash is for nvcc's own list syntax, and what it leaves is for the shell.
    return "\\," if character[0] == "," else f"\\\\{character[0]}"


def injected_flags() -> str:
    return " ".join(os.environ.get(f"NVCC_{where}_FLAGS", "") for where in ("PREPEND", "APPEND"))
