"""Turns the arguments of torch's `load` into a request, and the library into torch's result."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opkiln._base import errors
from opkiln._base.errors import DeclarationError, UnavailableError, absolute
from opkiln._base.namedtuple import NamedTuple
from opkiln._base.settings import read_settings
from opkiln._load import registry
from opkiln._resolve import resolve
from opkiln._spec.request import Request, Style
from opkiln._toolchain.flags import with_paths_mapped
from opkiln.compat import _stock

StrPath = str | os.PathLike[str]


class LoadError(errors.LoadError, ImportError):
    """Code written for torch's loader catches ImportError."""


class OnlyTorch(Exception):
    """Says why a call is for torch's own loader."""


class Options(NamedTuple):
    cflags: Iterable[str] | None
    cudaflags: Iterable[str] | None
    ldflags: Iterable[str] | None
    include_paths: Iterable[StrPath] | None
    build_directory: StrPath | None
    with_cuda: bool | None
    with_sycl: bool | None


def request_for(name: str, sources: Sequence[str], texts: Mapping[str, str], options: Options) -> Request:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]+", name):
        raise DeclarationError(f"{name!r} cannot name an extension. Use letters, digits and '_'.")
    if not sources and not texts:
        raise DeclarationError(f"extension {name!r}: 'sources' is empty. List at least one file.")
    has_cuda = bool(options.with_cuda) or any(path.endswith(".cu") for path in (*sources, *texts))
    if options.with_sycl or any(path.endswith(".sycl") for path in sources):
        raise UnavailableError(f"extension {name!r}: opkiln does not build SYCL.")
    if reason := _stock.why_only_torch(list(sources), has_cuda or "cudnn" in str(options.ldflags)):
        raise OnlyTorch(reason)
    options = options._replace(
        cflags=_as_text(options.cflags),
        cudaflags=_as_text(options.cudaflags),
        ldflags=_as_text(options.ldflags),
    )
    # `$$` is how a `$` gets past ninja to the shell.
    if mark := re.search(r"`|\$\$", f"{options.cflags}{options.cudaflags}{options.ldflags}"):
        raise OnlyTorch(f"its flags have {mark[0]}, which needs a shell")
    # torch compiles in the build directory, so relative flags and inline code's includes start there.
    directory = absolute(os.fspath(options.build_directory)) if options.build_directory else None
    root = (
        os.path.commonpath([os.path.dirname(path) for path in sources])
        if sources
        else directory or absolute(".")
    )

    def arguments(flags: Iterable[str] | None) -> tuple[str, ...]:
        words = _split_flags(name, flags)
        if not directory:
            return words
        return tuple(with_paths_mapped(words, lambda path: _within(directory, path)))

    request = Request(
        name,
        "torch",
        root,
        sources=tuple(sources),
        inline=tuple(texts.items()),
        include_dirs=tuple(absolute(os.fspath(path)) for path in options.include_paths or ()),
        cxxflags=(*(("-iquote", directory) if texts and directory else ()), *arguments(options.cflags)),
        cudaflags=(
            *(("-I", directory) if texts and directory else ()),
            *_split_flags(name, options.cudaflags),
        ),
        ldflags=arguments(options.ldflags),
        cuda="required" if options.with_cuda else None,
        style=Style(opkiln_defaults=False, c_as_cxx=True),
    )
    return _stock.with_cuda_settings(request, through_shell=True) if has_cuda else request


def _as_text(flags: Iterable[str] | None) -> str:
    return flags if isinstance(flags, str) else " ".join(map(os.fspath, flags or ()))


def _split_flags(name: str, flags: Iterable[str] | None) -> tuple[str, ...]:
    """Splits flags as torch's shell would, so one item may hold several, or quotes. Nothing is expanded."""
    text = _as_text(flags)
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise DeclarationError(f"extension {name!r}: the flags {text!r} have an unclosed quote.") from None


def bindings(
    functions: str | Sequence[str] | Mapping[str, str], with_error_handling: bool, gil_not_used: bool
) -> list[str]:
    if isinstance(functions, str):
        functions = [functions]
    if not isinstance(functions, Sequence | Mapping):
        raise ValueError(f"Expected 'functions' to be a list or dict, but was {type(functions)}")
    documented = functions if isinstance(functions, Mapping) else {name: name for name in functions}
    call = "torch::wrap_pybind_function({})" if with_error_handling else "{}"
    lines = [
        f"m.def({_literal(name)}, {call.format(name)}, {_literal(doc)});" for name, doc in documented.items()
    ]
    return [
        f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{', py::mod_gil_not_used()' * gil_not_used}) {{",
        *lines,
        "}",
    ]


def deliver(request: Request, build_directory: StrPath | None, verbose: bool, as_module: bool) -> Any:
    """Builds or finds the request's file, loads it unless it is a program, and returns what torch would."""
    settings = read_settings()
    settings = settings._replace(verbose=settings.verbose or verbose)
    if request.style.executable:
        return _place(resolve(request, settings).library.path, build_directory)
    try:
        loaded, library = registry.load(request, settings)
    except errors.LoadError as error:
        raise LoadError(str(error)) from error.__cause__
    path = _place((loaded.library if os.path.exists(loaded.library.path) else library).path, build_directory)
    if not as_module:
        sys.modules["torch"].ops.loaded_libraries.add(path)
        return path
    if loaded.opened.module is None:
        raise LoadError(
            f"extension {request.name!r} defines no Python module. Add PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), "
            "or pass is_python_module=False if it only registers operators."
        )
    loaded.opened.module.__name__ = request.name
    return loaded.opened.module


def _place(path: str, build_directory: StrPath | None) -> str:
    """Puts the file in `build_directory` too, and returns the path that is safe to load again."""
    if not build_directory:
        return path
    target = os.path.join(build_directory, os.path.basename(path))
    with contextlib.suppress(OSError):
        if os.path.samefile(path, target):
            return target
    partial = f"{target}.{os.urandom(6).hex()}"
    try:
        os.makedirs(build_directory, exist_ok=True)
        # The dynamic linker knows a hard link for the same library. A copy would register everything again.
        with contextlib.suppress(OSError):
            os.link(path, partial)
        linked = os.path.exists(partial)
        if not linked:
            shutil.copy(path, partial)
        os.replace(partial, target)
    except OSError as error:
        raise errors.BuildError(
            f"cannot write {target} ({error.strerror}). Choose another build_directory."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
    return target if linked or not path.endswith(".so") else path


def _within(directory: str, path: str) -> str:
    joined = os.path.join(directory, path)
    return joined if os.path.exists(joined) else path


def _literal(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
