"""`opkiln stubs`."""

from __future__ import annotations

import argparse
import builtins
import keyword
import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln._base.errors import DeclarationError
from opkiln._cli import targets
from opkiln._cli.signatures import MODULES, signatures_of
from opkiln._extension import Extension
from opkiln._spec.toml import Declarations

if TYPE_CHECKING:
    from opkiln._cli.output import Commands

_FILE_NAME = "opkiln_types.py"
_FIRST_LINE = '"""Written by `opkiln stubs`. Run that again when an operator\'s arguments change."""'
_HEAD = """
# ruff: noqa
# pyright: reportInconsistentOverload=false, reportOverlappingOverload=false, reportSelfClsParameterName=false
# pyright: reportNoOverloadImplementation=false, reportInvalidTypeVarUse=false
# mypy: disable-error-code="overload-overlap, overload-cannot-match, no-overload-impl, empty-body"

from __future__ import annotations

import typing
{imports}

class _HasShape(typing.Protocol):
    @property
    def shape(self) -> typing.Any: ...


Array = typing.TypeVar("Array", bound=_HasShape)
"""


def add_to(commands: Commands) -> None:
    summary = "write the types of operators, for editors and type checkers"
    parser = commands.add_parser("stubs", help=summary, description=summary)
    parser.add_argument(
        "target", metavar="TARGET", help=f"{targets.HELP}; or a Python file that declares extensions"
    )
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    file = Path(arguments.target if arguments.target.endswith(".py") else targets.file_of(arguments.target))
    path, extensions = file.with_name(_FILE_NAME), _extensions_in(file)
    if path.exists() and not path.read_text(encoding="utf-8").startswith(_FIRST_LINE):
        raise DeclarationError(f"{path} was not written by this command, so it is left as it is. Rename it.")
    classes = "".join(
        f"\n\n{line}" if line[0] == "c" else line for each in extensions for line in _class_of(each)
    )
    used = [name for name in MODULES if name != "typing" and re.search(rf"(?<![\w.]){name}\.", classes)]
    imports = "".join(
        ["\nif typing.TYPE_CHECKING:\n"] * bool(used) + [f"    import {name}\n" for name in used]
    )
    path.write_text(f"{_FIRST_LINE}\n{_HEAD.format(imports=imports)}{classes}", encoding="utf-8")
    packages = [folder for folder in path.resolve().parents if (folder / "__init__.py").exists()]
    if packages:  # without it, type checkers pass over an installed package
        (packages[-1] / "py.typed").touch()
    name = _class_name(extensions[0])
    print(f"Wrote {path}. Name a class of it where you declare the extension:\n")
    print(f"  from {'.' * bool(packages)}{path.stem} import {name}\n\n  ext: opkiln.Extension[{name}] = ...")
    return 0


def _extensions_in(file: Path) -> Sequence[Extension]:
    if file.suffix == ".py":
        sys.path.insert(0, str(file.parent))
        found = [value for value in runpy.run_path(str(file)).values() if isinstance(value, Extension)]
    else:
        found = [Extension.from_file(file, name) for name in Declarations(str(file)).requests]
    if not found:
        raise DeclarationError(
            f"{file} declares no extension. Keep an opkiln.Extension in a global variable."
        )
    return list(dict.fromkeys(found))


def _class_name(extension: Extension) -> str:
    return "".join(word[:1].upper() + word[1:] for word in extension.name.split("_")) + "Ops"


def _class_of(extension: Extension) -> Iterator[str]:
    ops = extension.load()
    names = [name for name in dir(ops) if name.isidentifier() and not keyword.iskeyword(name)]
    yield f'class {_class_name(extension)}:\n    """The operators of {extension.name}."""\n'
    # Within the class, an operator hides a type of its name.
    hidden = "|".join(name for name in names if isinstance(getattr(builtins, name, None), type)) or "$^"
    for name in names:
        operator = getattr(ops, name)
        forms = [
            re.sub(rf"(?<![\w.])({hidden})\b(?!:)", r"builtins.\1", form) for form in signatures_of(operator)
        ]
        padded = (
            getattr(operator, "padded", operator)
            if extension._handle.request.framework == "portable"
            else operator
        )
        if padded is not operator:
            yield f"\n    class _{name}(typing.Protocol):\n"
            for method, form in (("__call__", forms[0]), ("padded", signatures_of(padded)[0])):
                yield f"        def {method}(_self, {form[1:]}: ...\n"
            yield f"\n    {name}: _{name}\n"
        elif not forms:
            yield f"\n    {name}: typing.Any\n"
        for form in forms if padded is operator else ():
            yield (
                "\n    @typing.overload" * (len(forms) > 1)
                + f"\n    @staticmethod\n    def {name}{form}: ...\n"
            )
