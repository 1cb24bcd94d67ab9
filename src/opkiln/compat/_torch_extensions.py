"""The declarations of a setup.py, with torch's folders and libraries filled in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opkiln._base.errors import UnavailableError
from opkiln._target import find_framework
from opkiln.compat import _stock

if TYPE_CHECKING:
    import setuptools


class OfCuda(str):
    """A folder that is listed only for the setup script to see. The build finds it by itself."""

    __slots__ = ()


def CppExtension(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> setuptools.Extension:
    """Returns a setuptools.Extension with torch's folders and libraries."""
    import setuptools

    if _is_for_torch(with_cuda=False):
        return _torchs("CppExtension", name, sources, *args, **kwargs)
    torch = find_framework("torch")
    libraries = ["c10", "torch", "torch_cpu", *([] if kwargs.get("py_limited_api") else ["torch_python"])]
    additions = {
        "include_dirs": torch.include_dirs(),
        "library_dirs": torch.library_dirs(),
        "libraries": libraries,
    }
    kwargs |= {key: [*(kwargs.get(key) or ()), *values] for key, values in additions.items()}
    kwargs["language"] = "c++"
    return setuptools.Extension(name, sources, *args, **kwargs)


def CUDAExtension(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> setuptools.Extension:
    """Returns a CppExtension with CUDA. A missing toolkit is an error only in the build, so metadata needs none."""
    from opkiln._gpu.cuda.places import find_toolkit

    if _is_for_torch(with_cuda=True):
        return _torchs("CUDAExtension", name, sources, *args, **kwargs)
    libraries = kwargs.pop("dlink_libraries", None) or []
    wants_device_link = kwargs.pop("dlink", False) or libraries
    extension = CppExtension(name, sources, *args, **kwargs)
    extension.libraries += ["cudart", "c10_cuda", "torch_cuda"]
    if wants_device_link:
        flags = flags_by_compiler(extension)
        linking = [
            *(f"-L{folder}" for folder in extension.library_dirs),
            *(f"-l{name}" for name in libraries),
        ]
        vars(extension)["extra_compile_args"] = flags | {
            "nvcc_dlink": [*flags["nvcc_dlink"], "-dlink", *linking, "-dlto"]
        }
    headers, folders = _stock.cuda_extras()
    if home := find_toolkit("torch", find_framework("torch").cuda_version, _stock.chosen_nvcc())[1]:
        headers.insert(0, f"{home}/include")
        folders.insert(0, f"{home}/lib64" if os.path.exists(f"{home}/lib64") else f"{home}/lib")
    extension.include_dirs += [OfCuda(folder) for folder in headers if folder != "/usr/include"]
    extension.library_dirs += map(OfCuda, folders)
    return extension


def flags_by_compiler(extension: setuptools.Extension) -> dict[str, list[str]]:
    given: Any = extension.extra_compile_args
    if not isinstance(given, dict):
        given = {"cxx": given, "nvcc": given}
    return {name: [flag for flag in given.get(name, ()) if flag] for name in ("cxx", "nvcc", "nvcc_dlink")}


def _is_for_torch(with_cuda: bool) -> bool:
    """Returns whether torch must declare the extension. Then BuildExtension hands it over too, and says why."""
    try:
        find_framework("torch")
    except UnavailableError:
        return True
    return bool(
        _stock.why_not_this_platform(with_cuda)
        or _stock.replaced_function() in ("include_paths", "library_paths")
    )


def _torchs(function: str, *args: Any, **kwargs: Any) -> setuptools.Extension:
    extension: setuptools.Extension = _stock.original(function)(*args, **kwargs)
    return extension
