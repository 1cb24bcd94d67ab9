"""Finds a library's XLA FFI handlers, their stages and their state types, and registers them when first used."""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from opkiln._base.errors import LoadError
from opkiln._base.namedtuple import cached_property
from opkiln._formats import Library, vendor_in

# CUDA is first, so that its plugin chooses the id of a type that both platforms use.
_PLATFORMS = {"_cuda": "CUDA", "": "cpu"}
_STAGES = ("instantiate", "prepare", "initialize", "execute")
# Reading the state of one of these there crashes the process.
_NOT_RUN_ON_CPU = ("prepare", "initialize")
_TYPE_PARTS = ("type_id", "type_info")
_OLDEST_API = (0, 1)
_METADATA_EXTENSION = 1
_CALL_FRAME_SIZE = 168  # a handler insists on exactly this
_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
# The function that asserts that a type is registered leaves its own name in the library, as gcc or clang spells it.
_ASSERTING = re.compile(
    rb"CtxDecoding<xla::ffi::(?:State|UserData)<([^\0]+?)(?:, [^\0,]*ExecutionStage[^\0,]*?)?> ?>::Decode\("
    rb"(?:[^\0]*?\[with T = ([^;\]\0]+))?"
)
_TYPE_REMEDY = (
    'For each type T, export `extern "C" XLA_FFI_TypeId* NAME_type_id()`, which returns &T::id, and '
    '`extern "C" const XLA_FFI_TypeInfo* NAME_type_info()`, which returns the address of a static '
    "xla::ffi::MakeTypeInfo<T>(). A Python module may have NAME_type, a dict of both as capsules."
)

_registered_types: set[tuple[int, str]] = set()


class _Metadata(NamedTuple):
    version: tuple[int, int] | None
    makes_state: bool
    complaint: bytes


def operator_name(name: str) -> str:
    """Returns a handler's name without its platform and its "_execute"."""
    return name.removesuffix("_execute").removesuffix("_cuda")


class Handlers:
    """`functions` are a library's C functions, and `members` the attributes of its Python module."""

    def __init__(
        self, library: Library, functions: Mapping[str, int], members: Mapping[str, Any], api: tuple[int, int]
    ) -> None:
        self._library, self._functions, self._members, self._api = library, functions, members, api
        self._offered = {**members, **{name: _capsule(address) for name, address in functions.items()}}

    def find(self, name: str) -> Any:
        """Returns an operator or attribute. It calls nothing in the library, since tools read every attribute."""
        value = self._offered.get(name)
        if name not in self._offered or _is_handler(value):
            return _Operator(lambda: self._register(name, self._offered))
        if callable(value) and not isinstance(value, type):
            return _Function(value, name, self._register, self._offered)
        return value

    def _register(self, name: str, offered: Mapping[str, Any], prefix: str = "") -> str:
        """Registers a handler with XLA for each of its platforms, and returns the name of the FFI target."""
        # XLA never lets go of a name, so each build has its own.
        target = self._unique(prefix + name)
        built = self._library.record["cuda"]
        bundles = {
            "ROCM" if suffix and built and vendor_in(built) == "rocm" else platform: stages
            for suffix, platform in _PLATFORMS.items()
            if (stages := _stages(name + suffix, offered))
        }
        if not bundles:
            raise _not_a_handler(name)
        for platform, stages in bundles.items():
            if "execute" not in stages or stages.keys() - _STAGES:
                raise LoadError(
                    f"the handler {name!r} has the stages {', '.join(stages)}. "
                    f"Give it 'execute', and no stage but {', '.join(_STAGES)}."
                )
            # JAX may only queue a registration, and a bad one then fails the first array operation of any kind.
            lacks_type = not all(self._is_ready(name, handler) for handler in stages.values())
            if (len(stages) > 1 or self._asserted_types) and not self._register_types(
                name, platform, lacks_type
            ):
                continue
            if not all(self._is_ready(name, handler) for handler in stages.values()):
                raise LoadError(
                    f"the state type of the handler {name!r} cannot be registered. {_TYPE_REMEDY}"
                )
            for stage in _NOT_RUN_ON_CPU if platform == "cpu" else ():
                if stage in stages and _metadata(stages[stage]).makes_state:
                    raise LoadError(
                        f"the handler {name!r} makes a state in its {stage} stage, which XLA does not run on "
                        f"the CPU. Make it in the instantiate stage, or name a GPU handler {name}_cuda."
                    )
            try:
                jax.ffi.register_ffi_target(target, stages, platform=platform)
            except (RuntimeError, ValueError) as error:
                raise LoadError(f"XLA refused the handler {name!r} ({error}). Correct its stages.") from None
        return target

    def _is_ready(self, name: str, handler: object) -> bool:
        """Checks a stage's API version. Returns False if it makes a state of a type that is not registered yet."""
        version, _, complaint = _metadata(handler)
        if b"must be registered" in complaint:
            return False
        if version is None:
            raise _not_a_handler(name)
        if not _OLDEST_API <= version <= self._api:
            raise LoadError(
                "the handler {!r} is built for XLA FFI {}.{}, but this jaxlib takes {}.{} to {}.{}. ".format(
                    name, *version, *_OLDEST_API, *self._api
                )
                + "Build it against this jaxlib's headers, or install the jax that it was built for."
            )
        return True

    def _register_types(self, name: str, platform: str, lacks_type: bool) -> bool:
        """Registers the library's state types for a platform. Returns False if JAX does not have that platform."""
        types = self._types
        # Nothing says which handler reads which type, and one that reads an unregistered type aborts.
        if len(types) < max(len(self._asserted_types), lacks_type):
            named = f" ({', '.join(self._asserted_types)})" if self._asserted_types else ""
            raise LoadError(
                f"the handler {name!r} cannot be registered: its library uses state types{named}, "
                f"and offers {len(types) or 'none'} of them. {_TYPE_REMEDY}"
            )
        if types:
            # As a backend starts, JAX registers the queued handlers before the queued types, which fails.
            jax.devices()
        for address, (label, parts) in types.items():
            identifier = ctypes.c_int64.from_address(address)
            is_ours = any((address, other) in _registered_types for other in _PLATFORMS.values())
            if (address, platform) not in _registered_types and (is_ours or not identifier.value):
                try:
                    jax.ffi.register_ffi_type(self._unique(label), parts, platform=platform)
                except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                    raise LoadError(
                        f"JAX refused the state type {label!r} ({error}). Upgrade jax, or correct the type. "
                        + _TYPE_REMEDY
                    ) from None
                _registered_types.add((address, platform))
            if not identifier.value:
                return False
        return True

    @cached_property
    def _types(self) -> dict[int, tuple[str, Any]]:
        """Maps the address of each type's id to its name and its capsules."""
        found = {}
        for name, value in self._offered.items():
            if name.endswith("_type_id"):
                parts = {part: self._type_part(name.removesuffix("type_id") + part) for part in _TYPE_PARTS}
            else:
                parts = _given(value) if name.endswith("_type") else value
            if isinstance(parts, dict) and all(_is_capsule(parts.get(part)) for part in _TYPE_PARTS):
                found[_address(parts["type_id"])] = name, parts
        return found

    def _type_part(self, name: str) -> object:
        if name not in self._functions:
            return _given(self._members.get(name))
        # Alone, a function of such a name may be anything.
        if all(f"{name.rpartition('_type_')[0]}_{part}" in self._functions for part in _TYPE_PARTS):
            address = ctypes.CFUNCTYPE(ctypes.c_void_p)(self._functions[name])()
            return address and _capsule(address)
        return None

    @cached_property
    def _asserted_types(self) -> list[str]:
        with open(self._library.path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return sorted(
                {(gcc or clang).decode(errors="replace") for clang, gcc in _ASSERTING.findall(data)}
            )

    def _unique(self, name: str) -> str:
        return f"{self._library.record['name']}.{name}.{self._library.digest[:16]}"


class _Operator:
    """It is `jax.ffi.ffi_call` for one handler, which its first call registers."""

    def __init__(self, register: Callable[[], str]) -> None:
        self._target = functools.cache(register)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return jax.ffi.ffi_call(self._target(), *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (jax.ffi.ffi_call, self._target())


class _Function:
    """A module's function. If it gives a handler, and is called with result shapes, it is that handler."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        register: Callable[..., str],
        offered: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._name, self._register, self._offered = function, name, register, offered
        self._operator: _Operator | None = None
        self._entries: dict[str, _Operator] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not _are_shapes(arguments[0] if arguments else options.get("result_shape_dtypes")):
            return self._function(*arguments, **options)
        if not self._operator:
            # An ordinary function may take arrays, so it is asked for a handler only once it has refused them.
            try:
                if not _is_handler(given := self._function(*arguments, **options)):
                    return given
            except TypeError:
                if not _is_handler(given := _given(self._function)):
                    raise
            self._operator = _Operator(
                lambda: self._register(self._name, {**self._offered, self._name: given})
            )
        return self._operator(*arguments, **options)

    def __getitem__(self, name: str) -> _Operator:
        """Returns a handler of the dict that the function gives."""
        if name not in self._entries:
            table = _given(self._function)
            if not isinstance(table, dict) or name not in map(operator_name, table):
                raise KeyError(f"{self._name}() gives no dict with the handler {name!r}")
            self._entries[name] = _Operator(lambda: self._register(name, table, f"{self._name}."))
        return self._entries[name]

    __iter__ = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self._operator.__reduce__() if self._operator else (functools.partial, (self._function,))


def _stages(name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    whole = _given(offered.get(name))
    if isinstance(whole, dict) and _is_handler(whole):
        return whole
    stages = {stage: _given(offered.get(f"{name}_{stage}")) for stage in _STAGES}
    stages = {stage: handler for stage, handler in stages.items() if _is_capsule(handler)}
    if not _is_capsule(whole):
        return stages
    # Beside a plain NAME, and without a state, NAME_prepare is an operator of its own.
    is_stateful = any(found.makes_state or found.complaint for found in map(_metadata, stages.values()))
    return (stages if is_stateful else {}) | {"execute": whole}


def _given(value: Any) -> Any:
    """Returns what a function of no arguments gives, and any other value as it is."""
    if not callable(value) or isinstance(value, type):
        return value
    try:
        return value()
    except TypeError:
        return None


def _are_shapes(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_are_shapes, value))
    return hasattr(value, "dtype") or type(value).__name__ == "AbstractToken"


def _is_handler(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & _STAGES) and all(map(_is_capsule, value.values()))
    return _is_capsule(value)


def _is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def _not_a_handler(name: str) -> LoadError:
    return LoadError(f"{name!r} is not an XLA FFI handler. Define it with XLA_FFI_DEFINE_HANDLER_SYMBOL.")


def _capsule(address: int) -> object:
    return jax.ffi.pycapsule(_Handler(address))


def _address(value: object) -> int:
    text, pointer, capsule = ctypes.c_char_p, ctypes.c_void_p, ctypes.py_object
    label = ctypes.PYFUNCTYPE(text, capsule)(("PyCapsule_GetName", ctypes.pythonapi))(value)
    return int(
        ctypes.PYFUNCTYPE(pointer, capsule, text)(("PyCapsule_GetPointer", ctypes.pythonapi))(value, label)
    )


def _metadata(handler: object) -> _Metadata:
    """Asks a handler for its metadata as XLA does. The structures of c_api.h are laid out as 64-bit words."""
    complaints = []

    def words(*first: int) -> ctypes.Array[ctypes.c_uint64]:
        return (ctypes.c_uint64 * 32)(*first)

    # A handler calls the API only to make an error, whose message is the third word of the arguments.
    def refuse(arguments: int) -> int:
        complaints.append(ctypes.c_char_p.from_address(arguments + 16).value or b"")
        return 1

    create, other = _Handler(refuse), _Handler(lambda arguments: 1)
    entries = [ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in (create, *[other] * 25)]
    api = words(256, 0, 24, 0, 0, 0, *entries)
    metadata = words(256, 24)
    extension = words(32, _METADATA_EXTENSION, 0, ctypes.addressof(metadata))
    frame = words(_CALL_FRAME_SIZE, ctypes.addressof(extension), ctypes.addressof(api))
    if _Handler(_address(handler))(ctypes.addressof(frame)) or not metadata[3]:
        return _Metadata(None, False, b"".join(complaints))
    return _Metadata((metadata[3] & 0xFFFFFFFF, metadata[3] >> 32), bool(metadata[5]), b"")
