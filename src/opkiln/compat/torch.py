"""`torch.utils.cpp_extension`, with the same signatures and results, on opkiln's cache.

Names that are not defined here, such as `CUDA_HOME` and `include_paths`, are torch's own.
"""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opkiln._errors import UnavailableError, absolute
from opkiln._frameworks import find_framework
from opkiln.compat import _torch_jit

if TYPE_CHECKING:
    from opkiln.compat._torch_setuptools import BuildExtension, CppExtension, CUDAExtension

__all__ = ["BuildExtension", "CUDAExtension", "CppExtension", "load", "load_inline", "patch"]
_STOCK = "torch.utils.cpp_extension"
# Made on first use, since they bring in setuptools.
_FOR_SETUP_SCRIPTS = ("BuildExtension", "CppExtension", "CUDAExtension")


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
    """Gives the module; with `is_python_module=False` the library's path; with `is_standalone` the program's."""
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
    request = _torch_jit.request_for(name, paths, {}, options)._replace(executable=is_standalone)
    return _torch_jit.deliver(request, build_directory, verbose, is_python_module)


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
) -> Any:
    """Like `load`, from strings. Headers are precompiled when that pays, whatever `use_pch` says."""
    bindings = [] if functions is None else _torch_jit.bindings(functions, with_pytorch_error_handling)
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


def patch() -> None:
    """Puts these functions in the place of torch's, for all code that looks them up from now on."""
    vars(_stock()).update(
        {name: __getattr__(name) for name in _FOR_SETUP_SCRIPTS},
        load=load,
        load_inline=load_inline,
        # Packages ask before they call `load`, which no longer needs ninja.
        is_ninja_available=lambda: True,
        verify_ninja_availability=lambda: None,
    )


def __getattr__(name: str) -> Any:
    if name in _FOR_SETUP_SCRIPTS:
        return getattr(importlib.import_module("opkiln.compat._torch_setuptools"), name)
    if name.startswith("__") or not _stock_mentions(name):
        raise AttributeError(f"neither {__name__} nor an installed {_STOCK} has {name!r}")
    return getattr(_stock(), name)


def _stock_mentions(name: str) -> bool:
    """Tools probe every module for names of their own, which is no reason to import torch."""
    if _STOCK in sys.modules:
        return True
    try:
        with open(f"{find_framework('torch').folder}/utils/cpp_extension.py", encoding="utf-8") as source:
            return name in re.findall(r"\w+", source.read())
    except (UnavailableError, OSError):
        return False


def _stock() -> Any:
    return importlib.import_module(_STOCK)


def _as_list(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def __dir__() -> list[str]:
    return __all__
