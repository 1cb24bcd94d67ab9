"""`opkiln audit FILE [--headers PATH | --stable-abi]`."""

from __future__ import annotations

import argparse
import os
import re
from typing import TYPE_CHECKING

from opkiln._audit import exports, extensions, headers, library, stability, wheel, wording
from opkiln._audit.environment import Environment
from opkiln._audit.findings import AuditError
from opkiln._audit.library import unreadable
from opkiln._cli.output import add_report, report
from opkiln._formats import version_numbers
from opkiln._platform.binary import BinaryError
from opkiln._target import find_framework

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    parser = add_report(
        commands, "audit", "say whether a library or wheel would load here, and why not", _audit
    )
    parser.add_argument(
        "file", metavar="FILE", help="a shared library, or a wheel of up to 4 GiB; none of it is run"
    )
    parser.add_argument(
        "--stable-abi",
        nargs="?",
        const="",
        metavar="VERSION",
        help="check instead that FILE, or each object in a build's folder, uses only torch's stable ABI; "
        "with a VERSION such as 2.10, also that it runs there",
    )
    group = parser.add_argument_group("checking a library's exports instead")
    group.add_argument(
        "--headers",
        action="append",
        metavar="PATH",
        help="a folder of headers, or one header, whose exported functions must all be in the library",
    )
    group.add_argument(
        "-I", action="append", default=[], dest="include_dirs", metavar="DIR", help="as for a compiler"
    )
    group.add_argument(
        "-D", action="append", default=[], dest="defines", metavar="NAME[=VALUE]", help="likewise"
    )
    group.add_argument(
        "--std", metavar="STANDARD", help="such as c11 or c++17; the default is gnu++20, or gnu17 for C"
    )
    parser.set_defaults(misuse=parser.error)


def _audit(arguments: argparse.Namespace) -> int:
    if arguments.headers and arguments.file.endswith(".whl"):
        arguments.misuse("--headers takes a library, not a wheel")
    if not arguments.headers and (arguments.include_dirs or arguments.defines or arguments.std):
        arguments.misuse("-I, -D and --std go with --headers")
    if arguments.stable_abi is not None and (
        arguments.headers or not re.fullmatch(r"(\d+(\.\d+)+)?", arguments.stable_abi)
    ):
        arguments.misuse("--stable-abi takes a version such as 2.10, or none, and no --headers")
    try:
        if arguments.stable_abi is not None:
            return _stability(arguments)
        return _exports(arguments) if arguments.headers else _loading(arguments)
    except BinaryError as error:
        raise unreadable(arguments.file, error) from None


def _loading(arguments: argparse.Namespace) -> int:
    path, environment = arguments.file, Environment()
    if path.endswith(".whl") and os.path.isfile(path):
        found, about = wheel.audit(path, environment), ""
        count = f" ({len(found.libraries)} shared {'library' if len(found.libraries) == 1 else 'libraries'})"
    else:
        with library.require_library(path, path), environment:
            found = library.audit(path, environment)
        about, count = found.libraries[0], ""
    after = f", after importing {' and '.join(found.frameworks)}" if found.frameworks else ""
    outcome = (
        f"will not load here: {len(found.problems)} problem(s)" if found.problems else f"loads here{after}"
    )
    data: dict[str, object] = {"file": path, "loads": not found.problems, **found._asdict()}
    data["stability"] = [each._asdict() for each in found.stability]
    lines = []
    if found.problems or found.warnings:
        data["problems"] = list(map(wording.as_data, found.problems))
        data["warnings"] = list(map(wording.as_data, found.warnings))
        lines = [*wording.lines(found.problems, about), *wording.lines(found.warnings, about, "Warning: ")]
    abis = [line for each in found.stability for line in wording.stability_lines(each, limit=0)]
    report(arguments, data, [*lines, *abis, f"{path}{count} {outcome}"])
    return 1 if found.problems else 0


def _stability(arguments: argparse.Namespace) -> int:
    path, torch, wanted = arguments.file, find_framework("torch"), version_numbers(arguments.stable_abi)
    if os.path.isdir(path):
        found = list(stability.verdicts(stability.objects_in(path), torch))
    elif path.endswith(".whl"):
        with wheel.unpacked(path) as (unpacked, _):
            verdicts = stability.verdicts(unpacked.libraries, torch)
            found = [each._replace(file=os.path.relpath(each.file, unpacked.root)) for each in verdicts]
    else:
        with library.require_library(path, path):
            found = list(stability.verdicts([path], torch))
    if not found and os.path.isdir(path):
        raise AuditError(f"no object (*.o) below {path} calls torch. Name the folder of a finished build.")
    failed = [each for each in found if not each.oldest or (wanted and version_numbers(each.oldest) > wanted)]
    lines = [line for each in found for line in wording.stability_lines(each, limit=None)]
    if any(not each.oldest for each in failed):
        lines.append(
            "Use only the headers in torch/csrc/stable and torch/headeronly. "
            "With TORCH_TARGET_VERSION defined, the compiler points at the others."
        )
    elif failed and wanted < (2, 10):
        lines.append(
            f"opkiln knows torch from 2.10 on, and {arguments.stable_abi} is older. Name 2.10 or later."
        )
    elif failed:
        target = f"{wanted[0] << 56 | wanted[1] << 48:#018x}"
        lines.append(f"For torch {arguments.stable_abi}, compile with -DTORCH_TARGET_VERSION={target}.")
    data = {"file": path, "stable": not failed, "stability": [each._asdict() for each in found]}
    report(arguments, data, lines or [f"{path} calls nothing in torch"])
    return int(bool(failed))


def _exports(arguments: argparse.Namespace) -> int:
    path, environment = arguments.file, Environment()
    with library.require_library(path, path) as file, extensions.generated_headers(path) as generated:
        options = headers.Options([*arguments.include_dirs, *generated], arguments.defines, arguments.std)
        found = exports.check(file, arguments.headers, options, environment)
    lines = wording.lines(found.missing)
    if found.unparsed:
        lines += [
            "Headers that do not parse:",
            *(f"  {name}\n    {why}" for name, why in found.unparsed.items()),
        ]
        lines.append("  Give the -I, -D and --std that they need, or name only the other headers.")
    which = "declare as exported" if found.marked else "declare (they mark none as exported)"
    exported = found.checked - len(found.missing)
    lines.append(f"{path} exports {exported} of the {found.checked} functions that the headers {which}")
    report(
        arguments,
        {"file": path, **found._asdict(), "missing": list(map(wording.as_data, found.missing))},
        lines,
    )
    return 1 if found.missing or found.unparsed else 0
