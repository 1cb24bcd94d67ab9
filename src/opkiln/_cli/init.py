"""`opkiln init`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import keyword
import re
import shlex
import string
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln._base.errors import DeclarationError, absolute
from opkiln._spec.request import FRAMEWORKS
from opkiln._target import adapter_for

if TYPE_CHECKING:
    from opkiln._cli.output import Commands

_TEMPLATES = Path(__file__).with_name("templates")
_HEADERS = {"python": ["pybind11"]}
_TESTING = {"portable": ["numpy"]}
# They come with the framework, with the GPU's wheels, or with another extension.
_NOT_BUNDLED = {"torch": ["libtorch*", "libc10*"], "paddle": ["libpaddle*", "libphi*", "libcommon*"]}


class _Template(string.Template):
    delimiter = "@"


def add_to(commands: Commands) -> None:
    summary = "start a package with one working operator and its test"
    parser = commands.add_parser("init", help=summary, description=summary)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the package is named after it")
    parser.add_argument("--framework", required=True, choices=FRAMEWORKS)
    parser.set_defaults(execute=_execute)


def _values(package: str, framework: str) -> dict[str, str]:
    distribution, headers = adapter_for(framework).distribution, _HEADERS.get(framework, [])
    pinned = []
    if distribution:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            pinned = [f"{distribution}=={importlib.metadata.version(distribution).partition('+')[0]}"]
    lists = {
        "requires": ["hatchling", "opkiln", *headers],
        "dependencies": ["opkiln", *filter(None, [distribution])],
        "testing": ["pytest", *_TESTING.get(framework, ()), *pinned],
    }
    excluded = [*_NOT_BUNDLED.get(framework, ()), "libcudart*", "libamdhip64*", "libopkiln-*"]
    return {
        **{key: ", ".join(f'"{name}"' for name in names) for key, names in lists.items()},
        "package": package,
        "distribution": package.replace("_", "-"),
        "framework": framework,
        "fields": "".join(f'\ninclude_dirs = ["installed:{name}/include"]' for name in headers),
        "python": "cp{}{}".format(*sys.version_info),
        "pinned": pinned[0] if pinned else distribution or "none",
        "excluded": " ".join(f"--exclude '{name}'" for name in excluded),
    }


def _execute(arguments: argparse.Namespace) -> int:
    folder, framework = Path(absolute(str(arguments.folder))), arguments.framework
    package = re.sub(r"[\s._-]+", "_", folder.resolve().name.lower()).strip("_")
    if not re.fullmatch(r"[a-z]\w*", package, re.A) or keyword.iskeyword(package):
        raise DeclarationError(
            f"{package!r} cannot name a package. Choose a folder name of ASCII letters and digits."
        )
    if package in (*sys.stdlib_module_names, *FRAMEWORKS, "opkiln"):
        raise DeclarationError(
            f"a package named {package!r} would clash with that module. Choose another name."
        )
    values = _values(package, framework)
    files = {
        folder / "pyproject.toml": "common/pyproject.toml",
        folder / ".github/workflows/wheel.yml": "common/wheel.yml",
        folder / f"src/{package}/opkiln.toml": "common/opkiln.toml",
        folder / f"src/{package}/__init__.py": f"{framework}/init.py",
        folder / f"src/{package}/csrc/square.cpp": f"{framework}/square.cpp",
        folder / "tests/test_square.py": f"{framework}/test.py",
    }
    if taken := [path for path in files if path.exists()]:
        raise DeclarationError(f"{taken[0]} exists, so nothing was written. Choose a new folder.")
    try:
        for path, template in files.items():
            text = _Template((_TEMPLATES / f"{template}.in").read_text(encoding="utf-8")).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise DeclarationError(
            f"cannot write {error.filename} ({error.strerror}). Choose another folder."
        ) from None
    place = shlex.quote(str(folder.resolve()))
    print(f"Created the package {package}. Install and test it in this environment:\n")
    pip = "pip" if importlib.util.find_spec("pip") else "uv pip"
    tools = " ".join(
        ["hatchling", "editables", *_HEADERS.get(framework, ()), "pytest", *_TESTING.get(framework, ())]
    )
    print(f"  {pip} install {tools}\n  {pip} install --no-build-isolation -e {place}")
    print(f"  pytest {place}\n\nopkiln is on no package index, so an isolated build would not find it.")
    return 0
