"""The declaration that users hold, and its lazy operators."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, TypeVar, Unpack

from opkiln._errors import DeclarationError
from opkiln._handle import Handle, Operators
from opkiln._spec import fields as _fields

if TYPE_CHECKING:
    from pathlib import Path

    from opkiln._resolve.status import Status

    StrPath = str | os.PathLike[str]

    class Fields(TypedDict, total=False):
        framework: str
        root: StrPath
        include_dirs: Iterable[StrPath]
        defines: Mapping[str, str | int | float | None]
        cflags: Iterable[str]
        cxxflags: Iterable[str]
        ldflags: Iterable[str]
        libraries: Iterable[str]
        library_dirs: Iterable[StrPath]
        openmp: bool
        cmake: Mapping[str, Any]
        library: StrPath


_Hook = TypeVar("_Hook", bound=Callable[[Any], object])


class Extension:
    """An immutable, picklable declaration of native operators.

    Declaring imports no framework, starts no process and touches no file. Relative paths start at the
    folder of the declaring file. docs/reference.md lists the fields.
    """

    name: str
    ops: Operators
    _handle: Handle
    _siblings: dict[str, Extension]

    def __init__(
        self, name: str, sources: StrPath | Iterable[StrPath] = (), **fields: Unpack[Fields]
    ) -> None:
        self._adopt(Handle(_fields.declare(name, {"sources": sources, **fields}, _callers_folder())))

    def load(self, *, force: bool = False) -> Operators:
        """Loads now, and sees any edit since the last load. `force` compiles again."""
        self._handle.load(force)
        return self.ops

    def build(self, *, force: bool = False) -> Path:
        """Builds without loading, and gives the library's path."""
        from pathlib import Path

        from opkiln._resolve import resolve
        from opkiln._settings import read_settings

        return Path(resolve(self._handle.request, read_settings(), force).library.path)

    def on_load(self, fn: _Hook) -> _Hook:
        """Decorator. `fn(ops)` runs once per loaded library, before any other thread sees it."""
        if not callable(fn):
            raise DeclarationError(f"extension {self.name!r}: on_load needs a function, not {fn!r}.")
        self._handle.add_hook(fn)
        return fn

    def status(self) -> Status:
        """Whether it can be loaded, and from where. Never builds, loads or uses the network."""
        from opkiln._resolve.status import Status, status_of

        handle = self._handle
        return Status(True, (), handle.origin) if handle.loaded else status_of(handle.request)

    def specialize(self, suffix: str, **fields: Any) -> Extension:
        """A sibling named `NAME_suffix`, with no hooks. Mappings are merged, other fields replaced."""
        key = repr((suffix, fields))
        if key not in self._siblings:
            request = self._handle.request
            declared = _fields.merged(_fields.fields_of(request), fields)
            sibling = _fields.declare(f"{self.name}_{suffix}", declared, request.root, dict(request.inline))
            self._siblings.setdefault(key, _with_handle(Handle(sibling)))
        return self._siblings[key]

    def _adopt(self, handle: Handle) -> None:
        vars(self).update(name=handle.request.name, ops=handle.ops, _handle=handle, _siblings={})

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(
            f"an Extension cannot be changed. Use specialize() for one with another {name!r}."
        )

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extension) and self._handle.request == other._handle.request

    def __hash__(self) -> int:
        return hash(self._handle.request)

    def __repr__(self) -> str:
        return f"opkiln.Extension({self.name!r}, framework={self._handle.request.framework!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_handle, (self._handle,)


def load(name: str, sources: StrPath | Iterable[StrPath] = (), **fields: Unpack[Fields]) -> Operators:
    """`Extension(...).load()`."""
    return Extension(name, sources, **fields).load()


def load_inline(name: str, code: str, **fields: Unpack[Fields]) -> Operators:
    """Like `load`, from a string of C++."""
    if not isinstance(code, str):
        raise DeclarationError(f"extension {name!r}: the code must be a string, not {type(code).__name__}.")
    return _with_handle(Handle(_fields.declare(name, fields, _callers_folder(), {"main.cpp": code}))).load()


def _with_handle(handle: Handle) -> Extension:
    extension = Extension.__new__(Extension)
    extension._adopt(handle)
    return extension


def _callers_folder() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    file = frame.f_globals.get("__file__")
    return os.path.dirname(os.path.abspath(file)) if isinstance(file, str) else os.getcwd()
