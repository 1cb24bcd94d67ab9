"""torch's own builder: what the program has changed in it, and the handing over of a build to it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from opkiln._base import log
from opkiln._base.errors import UnavailableError
from opkiln._base.settings import read_settings, read_words
from opkiln._frameworks import assignments_in, package_folder
from opkiln._frameworks.torch import NVCC_FLAGS, Adapter
from opkiln._platform import find_program
from opkiln._spec.request import Request
from opkiln._toolchain.commands import words_of

_T = TypeVar("_T")
NAME = "torch.utils.cpp_extension"
# A program that wraps one of these has not changed how anything is compiled.
_ENTRIES = re.compile(r"load(_inline)?|\w+Extension|\w+_ninja_availab\w+|__getattr__|_find_\w+_home")
_OTHER_SOURCES = (".sycl", ".hip", ".cuh", ".m", ".mm", ".f", ".f90", ".o", ".a")

originals: dict[str, Any] = {}
"""What `patch` has put aside."""
stand_ins: dict[str, Any] = {}
"""What it has put in their place."""
_here = threading.local()


def module() -> Any:
    return importlib.import_module(NAME)


def original(name: str) -> Any:
    stock = module()  # its import may be what patches it
    return originals[name] if name in originals else getattr(stock, name)


def build_extension_class() -> Any:
    stock = module()
    return originals["class"]() if originals else stock.BuildExtension


def is_building() -> bool:
    """Returns whether this thread is inside torch's builder, where opkiln's stand-ins must step aside."""
    return bool(getattr(_here, "depth", 0))


def why_only_torch(sources: list[str], with_cuda: bool) -> str | None:
    """Says why opkiln would not build these sources as torch does, or returns None if it would."""
    if other := next((source for source in sources if source.endswith(_OTHER_SOURCES)), None):
        return f"opkiln does not compile {os.path.basename(other)}"
    changed = replaced_function()
    return why_not_this_platform(with_cuda) or (changed and f"the program has replaced torch's {changed}")


def why_not_this_platform(with_cuda: bool) -> str | None:
    if sys.platform != "linux":
        return f"opkiln builds on Linux only, and this is {sys.platform}"
    return "this torch is built for ROCm" if with_cuda and _is_for_rocm() else None


def hand_over(name: str, reason: str | UnavailableError, build: Callable[[], _T]) -> _T:
    """Warns in one line that torch's builder takes over, and runs `build` with torch's own functions in place."""
    if not read_settings().jit:
        raise (
            reason
            if isinstance(reason, UnavailableError)
            else UnavailableError(
                f"extension {name!r} must be compiled by torch, since {reason}. Unset OPKILN_JIT."
            )
        )
    log.warn_once(f"{name} is left to torch's own builder: {str(reason).splitlines()[0]}")
    try:
        with _building():
            return build()
    except Exception as error:
        if not isinstance(reason, UnavailableError):
            raise
        raise UnavailableError(f"{reason}\ntorch's own builder failed too: {error}") from error


def with_cuda_settings(request: Request, through_shell: bool) -> Request:
    """Adds what torch takes, for an extension with CUDA, from the environment and from its module's variables."""
    stock = vars(sys.modules[NAME]) if NAME in sys.modules else {}
    headers, libraries = cuda_extras()
    common = tuple(stock.get("COMMON_NVCC_FLAGS", NVCC_FLAGS))
    common = tuple(shlex.split(" ".join(common))) if through_shell else common
    has_host = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in (*common, *request.cudaflags))
    host = [] if has_host else words_of("CC")[1][:1]
    return request._replace(
        include_dirs=(*request.include_dirs, *headers),
        library_dirs=(*request.library_dirs, *libraries),
        cudaflags=(*(("-ccbin", *host) if host else ()), *request.cudaflags),
    ).with_style(framework_cudaflags=None if common == NVCC_FLAGS else common, gpu_compiler=chosen_nvcc())


def cuda_extras() -> tuple[list[str], list[str]]:
    """Returns the folders of headers and of libraries that CUDA_INC_PATH and CUDNN_HOME add."""
    cudnn = (
        getattr(sys.modules.get(NAME), "CUDNN_HOME", None)
        or os.environ.get("CUDNN_HOME")
        or os.environ.get("CUDNN_PATH")
    )
    headers = filter(None, [os.environ.get("CUDA_INC_PATH"), cudnn and f"{cudnn}/include"])
    libraries = filter(os.path.isdir, [f"{cudnn}/lib64", f"{cudnn}/lib"] if cudnn else [])
    return [os.path.abspath(path) for path in headers if path != "/usr/include"], list(
        map(os.path.abspath, libraries)
    )


def chosen_nvcc() -> tuple[str, ...]:
    """Returns the nvcc that PYTORCH_NVCC or a changed CUDA_HOME in torch chooses, as a style's `gpu_compiler`."""
    if words := read_words("PYTORCH_NVCC"):
        return "PYTORCH_NVCC", *words
    home, on_path = getattr(sys.modules.get(NAME), "CUDA_HOME", None), find_program("nvcc")
    guessed = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    guessed = guessed or (os.path.dirname(os.path.dirname(on_path)) if on_path else "/usr/local/cuda")
    return ("torch's CUDA_HOME", f"{home}/bin/nvcc") if home and home != guessed else ()


def is_torchs(function: object) -> bool:
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return bool(code and code.co_filename.endswith("torch/utils/cpp_extension.py"))


def replaced_function() -> str | None:
    stock = vars(sys.modules[NAME]) if NAME in sys.modules else {}
    for decorator, name in _definitions() if stock else ():
        found = stock.get(name)
        if name in originals and found is stand_ins.get(name):
            found = originals[name]
        # A wrapper may copy a function's name and module, but its code is its own.
        is_own = is_torchs(found) and found.__code__.co_name == name  # type: ignore[union-attr]
        if not is_own and not decorator and not _ENTRIES.fullmatch(name):
            return name
    return None


@functools.cache
def _definitions() -> list[tuple[str, str]]:
    """Returns the decorator, if any, and the name of each function in torch's builder."""
    try:
        return re.findall(r"\n(@.*\n)?def (\w+)", Adapter().builder_source())
    except UnavailableError:  # a torch that is too old, which the build reports
        return []


def _is_for_rocm() -> bool:
    if torch := sys.modules.get("torch"):
        return bool(torch.version.hip)
    return assignments_in(f"{package_folder('torch', 'torch')}/version.py").get("hip", "None") != "None"


@contextlib.contextmanager
def _building() -> Iterator[None]:
    _here.depth = getattr(_here, "depth", 0) + 1
    try:
        yield
    finally:
        _here.depth -= 1
