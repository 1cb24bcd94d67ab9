"""`torch.utils.cpp_extension`, with the same signatures and results, on opkiln's cache.

Names that are not defined here, such as `CUDA_HOME` and `include_paths`, are torch's own.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from opkiln._base.errors import UnavailableError, absolute
from opkiln._frameworks.torch import Adapter
from opkiln.compat import _stock, _torch_jit
from opkiln.compat._torch_extensions import CppExtension, CUDAExtension

if TYPE_CHECKING:
    from opkiln.compat._torch_setuptools import BuildExtension

__all__ = ["BuildExtension", "CUDAExtension", "CppExtension", "load", "load_inline", "patch"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _or_torchs(ours: _Function) -> _Function:
    """Hands a call to torch's function of the same name where opkiln cannot serve it."""

    @functools.wraps(ours)
    def call(*arguments: Any, **named: Any) -> Any:
        def torchs() -> Any:
            return _stock.original(ours.__name__)(*arguments, **named)

        if _stock.is_building():
            return torchs()
        name = str(arguments[0] if arguments else named.get("name"))
        if (given := _bound(ours, arguments, named)) is None:
            if (known := _bound(_stock.original(ours.__name__), arguments, named)) is None:
                return torchs()  # a mistake, whose TypeError some packages read
            given = known
        if unknown := sorted(given.keys() - inspect.signature(ours).parameters.keys()):
            return _stock.hand_over(name, f"opkiln does not know the argument {unknown[0]!r}", torchs)
        try:
            return ours(**given)
        except _torch_jit.OnlyTorch as reason:
            return _stock.hand_over(name, str(reason), torchs)
        except UnavailableError as error:
            return _stock.hand_over(name, error, torchs)

    return cast(_Function, call)


def _bound(function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments by name. A newer torch may have them in another order, so its signature comes first."""
    for candidate in filter(None, (_stock.originals.get(function.__name__), function)):
        with contextlib.suppress(TypeError):
            return dict(inspect.signature(candidate).bind(*arguments, **named).arguments)
    return None


@_or_torchs
def load(
    name: str,
    sources: str | Sequence[str | os.PathLike[str]],
    extra_cflags: Iterable[str] | None = None,
    extra_cuda_cflags: Iterable[str] | None = None,
    extra_sycl_cflags: Iterable[str] | None = None,
    extra_ldflags: Iterable[str] | None = None,
    extra_include_paths: Iterable[str | os.PathLike[str]] | None = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Builds an extension and returns its module, as torch's `load` does.

    With `is_python_module=False` it returns the library's path, and with `is_standalone` the program's.
    """
    if is_python_module and is_standalone:
        raise ValueError("`is_python_module` and `is_standalone` are mutually exclusive.")
    paths = [
        absolute(os.fspath(path))
        for path in ([sources] if isinstance(sources, str | os.PathLike) else sources)
    ]
    options = _torch_jit.Options(
        extra_cflags,
        extra_cuda_cflags,
        extra_ldflags,
        extra_include_paths,
        build_directory,
        with_cuda,
        with_sycl,
    )
    request = _torch_jit.request_for(name, paths, {}, options).with_style(executable=is_standalone)
    return _torch_jit.deliver(request, build_directory, verbose, is_python_module)


@_or_torchs
def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Iterable[str] | None = None,
    extra_cuda_cflags: Iterable[str] | None = None,
    extra_sycl_cflags: Iterable[str] | None = None,
    extra_ldflags: Iterable[str] | None = None,
    extra_include_paths: Iterable[str | os.PathLike[str]] | None = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
) -> Any:
    """Does what `load` does, from strings. Headers are precompiled when that pays, whatever `use_pch` says."""
    bindings = (
        [] if functions is None else _torch_jit.bindings(functions, with_pytorch_error_handling, gil_not_used)
    )
    implicit = [] if no_implicit_headers else ["#include <torch/extension.h>"]
    texts = {"main.cpp": "\n".join([*implicit, *_as_list(cpp_sources), *bindings])}
    if cuda_sources:
        headers = () if no_implicit_headers else ("torch/types.h", "cuda.h", "cuda_runtime.h")
        texts["cuda.cu"] = "\n".join(
            [*(f"#include <{header}>" for header in headers), *_as_list(cuda_sources)]
        )
    with_sycl = with_sycl or bool(sycl_sources)
    options = _torch_jit.Options(
        extra_cflags,
        extra_cuda_cflags,
        extra_ldflags,
        extra_include_paths,
        build_directory,
        with_cuda,
        with_sycl,
    )
    request = _torch_jit.request_for(name, [], texts, options)
    return _torch_jit.deliver(request, build_directory, verbose, is_python_module)


@_or_torchs
def _jit_compile(
    name: str,
    sources: Sequence[str],
    extra_cflags: Iterable[str] | None,
    extra_cuda_cflags: Iterable[str] | None,
    extra_sycl_cflags: Iterable[str] | None,
    extra_ldflags: Iterable[str] | None,
    extra_include_paths: Iterable[str] | None,
    build_directory: str,
    verbose: bool,
    with_cuda: bool | None,
    with_sycl: bool | None,
    is_python_module: bool,
    is_standalone: bool,
    keep_intermediates: bool = True,
) -> Any:
    """Stands in for the private function behind torch's `load`, which packages such as gsplat call."""
    return inspect.unwrap(load)(**locals())


def patch() -> None:
    """Puts these functions in the place of torch's, for all code that looks them up from now on."""
    from opkiln.compat import _patching

    functions = (load, load_inline, _jit_compile, CppExtension, CUDAExtension)
    _patching.patch({function.__name__: function for function in functions})


def __getattr__(name: str) -> Any:
    if name == "BuildExtension":  # made on first use, since it brings in setuptools
        return importlib.import_module("opkiln.compat._torch_setuptools").BuildExtension
    if name.startswith("__") or not _stock_mentions(name):
        raise AttributeError(f"neither {__name__} nor an installed {_stock.NAME} has {name!r}")
    return getattr(_stock.module(), name)


def _stock_mentions(name: str) -> bool:
    """Returns whether torch's builder may have `name`, without importing torch for each name that a tool probes."""
    try:
        return _stock.NAME in sys.modules or name in re.findall(r"\w+", Adapter().builder_source())
    except UnavailableError:
        return False


def _as_list(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def __dir__() -> list[str]:
    return __all__
