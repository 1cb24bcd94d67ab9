"""`opkiln doctor`: what this machine has, fit to paste into a bug report."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from opkiln import __version__, _gpu, _platform
from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._base.settings import read_settings
from opkiln._builder.requirements import cmake_tool
from opkiln._cache import digest
from opkiln._cache.location import writable_store
from opkiln._cli import targets
from opkiln._cli.output import add_report, in_units, report, table
from opkiln._platform import cpu, python, resources
from opkiln._remote.cache import RemoteCache
from opkiln._resolve.conflicts import installed_conflicts
from opkiln._resolve.status import status_of
from opkiln._spec.architectures import CPU_LEVELS
from opkiln._spec.request import FRAMEWORKS, Request
from opkiln._target import adapter_for, find_framework
from opkiln._toolchain import commands
from opkiln._toolchain.commands import child_environment, command_for
from opkiln._toolchain.compiler import probe

if TYPE_CHECKING:
    from opkiln._cli.output import Commands

_VARIABLES = (
    "CC",
    "CXX",
    "CUDACXX",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "TORCH_CUDA_ARCH_LIST",
    "HIPCXX",
    "ROCM_HOME",
    "ROCM_PATH",
    "PYTORCH_ROCM_ARCH",
    "MAX_JOBS",
)
_MAY_HOLD_SECRETS = ("OPKILN_REMOTE", "OPKILN_SIGNING_KEY", "OPKILN_TRUSTED_KEYS")


class Row(NamedTuple):
    section: str
    name: str
    state: str
    """"ok", "absent" (which may be fine), "problem", or for a variable "set"."""
    detail: str


def add_to(commands: Commands) -> None:
    parser = add_report(
        commands, "doctor", "show compilers, CUDA, frameworks, and each extension's status", _execute
    )
    parser.add_argument("target", metavar="TARGET", nargs="?", help=targets.HELP)


def _execute(arguments: argparse.Namespace) -> int:
    rows = [*_system(), *_building(), *_frameworks(), *_environment()]
    rows += _extensions(arguments.target) if arguments.target else []
    shown = [
        (
            row.section if row.section != above.section or row is above else "",
            row.name,
            row.state,
            row.detail.replace("\n", " "),
        )
        for above, row in zip([rows[0], *rows], rows, strict=False)
    ]
    report(arguments, {"checks": [row._asdict() for row in rows]}, table(shown))
    return int(any(row.state == "problem" for row in rows))


def _check(section: str, name: str, find: Callable[[], str], failing: str = "problem") -> Row:
    try:
        return Row(section, name, "ok", find())
    except OpkilnError as error:
        return Row(section, name, failing, str(error))


def _system() -> Iterator[Row]:
    yield Row("system", "opkiln", "ok", __version__)
    yield Row("system", "Python", "ok", f"{platform.python_version()} at {sys.executable}")
    header = f"{python.include_dirs()[0]}/Python.h"
    yield Row("system", "Python.h", "ok" if os.path.isfile(header) else "absent", header)
    levels = [
        name
        for name, (kind, needs) in CPU_LEVELS.items()
        if kind == _platform.machine() and cpu.features() >= {*needs}
    ]
    size = f"{resources.cores()} cores, {in_units(resources.free_memory())} free"
    yield Row(
        "system",
        "machine",
        "ok",
        ", ".join(
            [(levels or [_platform.machine()])[-1], *(f"glibc {v}" for v in [_platform.glibc()] if v), size]
        ),
    )


def _building() -> Iterator[Row]:
    if obstacle := _platform.why_not_building():
        yield Row("compilers", "all", "absent", obstacle)
        return
    yield _check("system", "settings, cache", lambda: writable_store(read_settings().cache_dir).folder)
    yield from (*_remote(), *_compilers())
    for section, vendor in (("CUDA", "cuda"), ("ROCm", "rocm")):
        yield from (Row(section, *row) for row in _gpu.vendor(vendor).report())


def _compilers() -> Iterator[Row]:
    def describe(language: str) -> str:
        found = probe(command_for(language), language, [], "/", child_environment("/", "/tmp"))
        return f"{found.version} at {found.argv[0]}"

    for language in ("c", "c++"):
        yield _check("compilers", language.upper(), partial(describe, language))
    for tool in ("cmake", "ninja"):
        yield _check("compilers", tool, partial(cmake_tool, tool), failing="absent")


def _frameworks() -> Iterator[Row]:
    for name in (name for name in FRAMEWORKS if adapter_for(name).distribution):
        try:
            framework = find_framework(name)
        except UnavailableError as error:
            yield Row("frameworks", name, "absent", str(error))
            continue
        cuda = "for ROCm" if framework.gpu_vendor == "rocm" else "CPU only"
        if _platform.IS_LINUX and not framework.lacks_cuda():
            command = _gpu.vendor("cuda").select(Request(name, name, "/"), framework).command
            cuda = command.obstacle or f"CUDA operators are built with {command.program}"
        yield Row("frameworks", name, "ok", f"{framework.identity[0]} at {framework.folder}; {cuda}")


def _environment() -> Iterator[Row]:
    names = (
        *sorted(name for name in os.environ if name.startswith("OPKILN_")),
        *_VARIABLES,
        *commands.FLAG_VARIABLES,
        *commands.SEARCH_VARIABLES,
    )
    for name in filter(os.environ.__contains__, names):
        yield Row(
            "environment", name, "set", "(not shown)" if name in _MAY_HOLD_SECRETS else os.environ[name]
        )


def _remote() -> Iterator[Row]:
    def ask() -> str:
        settings = read_settings()
        remote = RemoteCache(settings, settings.remote_push, complain=lambda problem: None)
        if settings.remote_push:
            remote.require_writing()
        list(remote.entries_of("0" * digest.LENGTH))
        return f"{remote.title} answers"

    if os.environ.get("OPKILN_REMOTE", "").strip():
        yield _check("system", "remote", ask)


def _extensions(target: str) -> Iterator[Row]:
    requests = targets.requests_in(target)
    if package := requests[0].package:
        yield from (
            Row("conflicts", text.split()[0], "problem", text) for text in installed_conflicts(package)
        )
    for request in requests:
        status = status_of(request)
        origin = {"build": "would be compiled", "cache": "in the cache"}.get(status.origin or "", "prebuilt")
        yield Row(
            "extensions", request.name, "ok" if status else "problem", " ".join(status.reasons) or origin
        )
