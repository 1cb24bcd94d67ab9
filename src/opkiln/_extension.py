"""The declaration that users hold, and its lazy operators."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypedDict, TypeVar, Unpack

from opkiln._base.errors import DeclarationError, did_you_mean
from opkiln._base.tracing import runs_while_tracing
from opkiln._handle import Handle, Operators
from opkiln._spec import fields as _fields

if TYPE_CHECKING:
    from pathlib import Path

    import typing_extensions

    from opkiln._resolve.status import Status

    _Ops = typing_extensions.TypeVar("_Ops", default=Operators, covariant=True)
    _Declared = typing_extensions.TypeVar("_Declared", default=Operators)
    StrPath = str | os.PathLike[str]

    class Fields(TypedDict, total=False):
        framework: Literal["torch", "jax", "paddle", "portable", "ctypes", "python"]
        root: StrPath
        include_dirs: Iterable[StrPath]
        defines: Mapping[str, str | int | float | None]
        cflags: Iterable[str]
        cxxflags: Iterable[str]
        cudaflags: Iterable[str]
        ldflags: Iterable[str]
        libraries: Iterable[str]
        library_dirs: Iterable[StrPath]
        openmp: bool
        cuda: Literal["required", "optional", "off"]
        cuda_archs: str | Iterable[str]
        cpu_variants: Iterable[str]
        cmake: Mapping[str, Any]
        library: StrPath
        depends: Sequence[Extension[Any]]
        public_headers: Iterable[StrPath]
else:
    _Ops = TypeVar("_Ops")


_DEFERS_ITS_BODY = 0x2A0  # the code flags of generators and async functions
_Hook = TypeVar("_Hook", bound=Callable[[Any], object])
_Callback = TypeVar("_Callback", bound=Callable[..., Any])


class Extension(Generic[_Ops]):
    """An immutable, picklable declaration of native operators.

    Declaring imports no framework, starts no process and touches no file. Relative paths start at the
    folder of the declaring file. docs/reference.md lists the fields. The type argument is a class that
    `opkiln stubs` has written.
    """

    name: str
    ops: _Ops
    _handle: Handle
    _siblings: dict[str, Extension[_Ops]]
    _declared_siblings: Mapping[str, Mapping[str, Any]]

    def __init__(
        self, name: str, sources: StrPath | Iterable[StrPath] = (), **fields: Unpack[Fields]
    ) -> None:
        self._adopt(_declare(name, {"sources": sources, **fields}, _callers_folder()))

    @classmethod
    def from_package(cls, package: str, name: str) -> Extension[_Declared]:
        """Returns the extension of the `[extensions.NAME]` table in an importable package's opkiln.toml."""
        from opkiln._spec.toml import file_in_package

        return cls.from_file(file_in_package(package), name)

    @classmethod
    def from_file(cls, path: StrPath, name: str) -> Extension[_Declared]:
        """Returns the extension of the `[extensions.NAME]` table in an opkiln.toml."""
        from opkiln._spec.toml import Declarations

        if not isinstance(path, str | os.PathLike):
            raise DeclarationError(
                f"from_file needs the path of an opkiln.toml or of its folder, not {path!r}."
            )
        declared = Declarations(os.fsdecode(path))
        return _with_handle(Handle(declared.request(name)), declared.specializations.get(name, {}))

    def load(self, *, force: bool = False) -> _Ops:
        """Loads now, seeing any edit since the last load, and returns `ops`. `force` compiles again."""
        self._handle.refresh(force)
        return self.ops

    def build(self, *, force: bool = False) -> Path:
        """Builds without loading, and returns the library's path."""
        from pathlib import Path

        from opkiln._base.settings import read_settings
        from opkiln._resolve import resolve

        return Path(resolve(self._handle.request, read_settings(), force).library.path)

    def on_load(self, fn: _Hook) -> _Hook:
        """Decorates a hook: `fn(ops)` runs once per loaded library, before any other thread sees it."""
        if not callable(fn) or getattr(getattr(fn, "__code__", None), "co_flags", 0) & _DEFERS_ITS_BODY:
            raise DeclarationError(f"extension {self.name!r}: on_load needs a plain function, not {fn!r}.")
        self._handle.hooks.add(fn)
        return fn

    def shape(self, name: str) -> Callable[[_Callback], _Callback]:
        """Decorates `fn(*inputs)`, which gets shapes in place of arrays and returns a tuple of output shapes."""
        return self._callback("shape", name)

    def vjp(self, name: str, saves: Iterable[str] | None = None) -> Callable[[_Callback], _Callback]:
        """Decorates `fn(grads, outputs, *inputs)`, which returns a tuple with a gradient or None per input array.

        `saves` names the inputs and outputs whose data it needs. By default all are kept for it.
        """
        if saves is None:
            return self._callback("vjp", name)
        names = tuple(saves) if isinstance(saves, Iterable) and not isinstance(saves, str) else None
        if names is None or not all(isinstance(each, str) for each in names):
            raise DeclarationError(
                f"extension {self.name!r}: 'saves' must be a list of names, such as ['x', 'y'], not {saves!r}."
            )
        return self._callback("vjp", name, tuple(sorted(names)))

    def jvp(self, name: str) -> Callable[[_Callback], _Callback]:
        """Decorates `fn(tangents, outputs, *inputs)`, which returns a tuple with a tangent for each output."""
        return self._callback("jvp", name)

    def _callback(self, kind: str, name: str, saves: object = None) -> Callable[[_Callback], _Callback]:
        if self._handle.request.framework != "portable":
            raise DeclarationError(
                f"extension {self.name!r}: ext.{kind} is for framework='portable'. "
                "Register with your framework in an on_load hook."
            )
        if not isinstance(name, str):
            raise DeclarationError(
                f'extension {self.name!r}: name the operator, as in @ext.{kind}("rms_norm").'
            )

        def add(fn: _Callback) -> _Callback:
            if not callable(fn):
                raise DeclarationError(f"extension {self.name!r}: ext.{kind} needs a function, not {fn!r}.")
            self._handle.add_callback(kind, name, fn, saves)
            return fn

        return add

    def status(self) -> Status:
        """Tells whether the extension can be loaded, and from where. Never builds, loads or uses the network."""
        from opkiln._resolve.status import Status, status_of

        handle = self._handle
        return Status(True, (), handle.origin) if handle.hooks.published else status_of(handle.request)

    def specialize(self, suffix: str, **fields: Any) -> Extension[_Ops]:
        """Returns a sibling named `NAME_suffix`, with no hooks. Mappings are merged, other fields replaced."""
        # Always called, since a tracing compiler that had looked at the table would not see it change.
        key = self._add_sibling(suffix, fields)
        return self._siblings[key]

    @runs_while_tracing
    def _add_sibling(self, suffix: str, fields: Mapping[str, Any]) -> str:
        """Declares a sibling unless it is known, and returns its key in `_siblings`."""
        spelling = repr((suffix, fields))
        if spelling in self._siblings:
            return spelling
        handle, request = self._handle, self._handle.request
        if not isinstance(suffix, str | int):
            raise DeclarationError(
                f"extension {self.name!r}: a suffix is a string such as 'd64', not {suffix!r}."
            )
        if self._declared_siblings and not fields and suffix not in self._declared_siblings:
            hint = did_you_mean(str(suffix), self._declared_siblings)
            raise DeclarationError(f"extension {self.name!r} has no specialization {suffix!r}.{hint}")
        declared = _fields.merged(_fields.fields_of(request), self._declared_siblings.get(suffix, {}))
        sibling = _declare(
            f"{self.name}_{suffix}", _fields.merged(declared, fields), request.root, dict(request.inline)
        )
        family = (request.family or request.name) if sibling.request.public_headers else None
        sibling.request = sibling.request._replace(package=request.package, family=family)
        sibling.depends = sibling.depends if "depends" in fields else handle.depends
        # The table keeps these handles alive, so their identities are not reused.
        key = repr((sibling.request.flattened(), *map(id, sibling.depends)))
        extension = self._siblings.setdefault(key, _with_handle(sibling))
        if _fields.is_shown_whole(fields):
            self._siblings[spelling] = extension
        return key

    def _adopt(self, handle: Handle, declared_siblings: Mapping[str, Mapping[str, Any]] = {}) -> None:
        vars(self).update(name=handle.request.name, ops=handle.ops, _handle=handle)
        vars(self).update(_siblings={}, _declared_siblings=declared_siblings)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(
            f"an Extension cannot be changed. Use specialize() for one with another {name!r}."
        )

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Extension)
            and self._handle.request.flattened() == other._handle.request.flattened()
        )

    def __hash__(self) -> int:
        return hash(self._handle.request.flattened())

    def __repr__(self) -> str:
        return f"opkiln.Extension({self.name!r}, framework={self._handle.request.framework!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_handle, (self._handle, self._declared_siblings)


def load(name: str, sources: StrPath | Iterable[StrPath] = (), **fields: Unpack[Fields]) -> Operators:
    """Declares an extension, loads it and returns its operators, as `Extension(...).load()` does."""
    return Extension(name, sources, **fields).load()


def load_inline(
    name: str,
    code: str,
    *,
    cuda_code: str | None = None,
    vjp: Mapping[str, Callable[..., Any]] = {},
    jvp: Mapping[str, Callable[..., Any]] = {},
    shape: Mapping[str, Callable[..., Any]] = {},
    **fields: Unpack[Fields],
) -> Operators:
    """Does what `load` does, from a string of C++ and one of CUDA.

    `vjp`, `jvp` and `shape` give portable operators, by name, what the methods of those names decorate.
    """
    if not isinstance(code, str) or not isinstance(cuda_code, str | None):
        raise DeclarationError(f"extension {name!r}: 'code' and 'cuda_code' must be strings.")
    texts = {"main.cpp": code, **({"cuda.cu": cuda_code} if cuda_code else {})}
    extension = _with_handle(_declare(name, fields, _callers_folder(), texts))
    for kind, functions in (("vjp", vjp), ("jvp", jvp), ("shape", shape)):
        if not isinstance(functions, Mapping):
            raise DeclarationError(
                f"extension {name!r}: {kind!r} must name each function's operator, as in {kind}={{'scale': fn}}."
            )
        for operator, function in functions.items():
            extension._callback(kind, operator)(function)
    ops: Operators = extension.load()
    return ops


def get_include() -> str:
    """Returns the folder of `<opkiln/op.h>`, for a build that opkiln does not drive."""
    return os.path.join(os.path.dirname(__file__), "include")


def _declare(
    name: str, fields: Mapping[str, Any], root: str | None, inline: Mapping[str, str] = {}
) -> Handle:
    handles: list[Handle] = []
    if isinstance(depends := fields.get("depends"), list | tuple):
        handles = [item._handle for item in depends if isinstance(item, Extension)]
        fields = {
            **fields,
            "depends": [item._handle.request if isinstance(item, Extension) else item for item in depends],
        }
    return Handle(_fields.declare(name, fields, root, inline), depends=handles)


def _with_handle(handle: Handle, declared_siblings: Mapping[str, Mapping[str, Any]] = {}) -> Extension[Any]:
    extension = Extension.__new__(Extension)
    extension._adopt(handle, declared_siblings)
    return extension


def _callers_folder() -> str | None:
    """Returns the calling file's folder, else the working directory; None if that has been deleted."""
    frame = sys._getframe(1)
    # `Extension[T](...)` comes through `typing`.
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "typing"):
        frame = frame.f_back
    file = frame.f_globals.get("__file__")
    try:
        return os.path.dirname(os.path.abspath(file)) if isinstance(file, str) else os.getcwd()
    except FileNotFoundError:
        return None
