"""Hands an extension with GPU code to torch's own loader, which alone translates torch's CUDA API for ROCm."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from opkiln._base.errors import BuildError
from opkiln._platform import linker
from opkiln._spec.architectures import codes_of
from opkiln._spec.request import Request
from opkiln._toolchain.flags import with_paths_mapped


def build_and_load(request: Request, sources: Sequence[str], verbose: bool) -> str:
    """Returns the path of the library, which torch has loaded."""
    from torch.utils import cpp_extension

    def for_ninja(flags: Iterable[str]) -> list[str]:
        return [shlex.quote(flag).replace("$", "$$") for flag in with_paths_mapped([*flags], request.path)]

    defines = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in request.defines]
    common = ["-O3", "-DOPKILN_WITH_CUDA", *defines, *(f"-I{folder}" for folder in request.include_dirs)]
    openmp = ["-fopenmp"] * request.openmp
    folders = [f"-L{folder}" for folder in request.library_dirs]
    run_paths = [word for folder in request.library_dirs for word in linker().run_path(request.path(folder))]
    options: dict[str, Any] = {
        "extra_cflags": for_ninja([*common, *openmp, *request.cflags, *request.cxxflags]),
        "extra_cuda_cflags": for_ninja(
            [
                *common,
                *(f"--offload-arch={code}" for code in codes_of("rocm", request.cuda_archs)),
                *request.cudaflags,
            ]
        ),
        "extra_ldflags": for_ninja(
            [*openmp, *request.ldflags, *folders, *run_paths, *(f"-l{name}" for name in request.libraries)]
        ),
        "with_cuda": True,
        "is_python_module": False,
        "verbose": verbose,
    }
    try:
        if not request.inline:
            return str(cpp_extension.load(request.name, [*sources], **options))
        cpp, gpu = (
            [t for name, t in request.inline if request.language(name) == kind] for kind in ("c++", "cuda")
        )
        return str(cpp_extension.load_inline(request.name, cpp, gpu, no_implicit_headers=True, **options))
    except (RuntimeError, OSError) as error:
        raise BuildError(f"torch's own loader failed to build extension {request.name!r}: {error}") from None
