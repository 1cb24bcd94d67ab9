"""PyTorch: pybind11 modules and dispatcher operators."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from opkiln import _platform
from opkiln._base.errors import UnavailableError
from opkiln._formats import version_numbers
from opkiln._frameworks import Framework, Runtime, assignments_in, package_folder
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary, Stability

_OLDEST = (2, 10)
_FIRST_WITH_CXX20 = (2, 12)
NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)
# ATen's loops size their buffers by this function, and then start as many threads as OpenMP likes.
_THREADS_SOURCE = """
extern "C" int torch_get_num_threads(unsigned *);
extern "C" void omp_set_num_threads(int);
namespace at {
__attribute__((visibility("hidden"), weak)) int get_num_threads() {
  unsigned count = 1;
  torch_get_num_threads(&count);
  omp_set_num_threads(static_cast<int>(count));
  return static_cast<int>(count);
}
}
"""
_WITH_ANOTHER_OPENMP = {"__kmpc_fork_call", "_ZN2at15get_num_threadsEv"}


class Adapter(Framework):
    name = "torch"
    folder: str
    distribution = "torch"
    uses_python = True
    links_cuda = True
    compile_memory = 2**31
    threads_source = _THREADS_SOURCE

    def __init__(self) -> None:
        self.folder = package_folder("torch", "torch")
        build = assignments_in(f"{self.folder}/version.py")
        release = build["__version__"].partition("+")[0]
        self._version = version_numbers(release)[:2]
        if self._version < _OLDEST:
            raise UnavailableError(
                f"torch {release} is installed, but opkiln needs 2.10 or later. Upgrade it."
            )
        # A release's CPU and CUDA builds share one C++ ABI; a build from source is known by its commit.
        is_release = release.replace(".", "").isdecimal()
        self.facts = {"torch": release if is_release else f"{release}+{build.get('git_version', '')[:10]}"}
        self._label = build["__version__"]
        if build.get("cuda", "None") != "None":
            self._note_cuda(build["cuda"])
        self.gpu_vendor = "rocm" if build.get("hip", "None") != "None" else "cuda"
        core = f"{self.folder}/lib/libtorch_cpu.so"
        self.identity = (
            build["__version__"],
            build.get("git_version"),
            os.path.exists(core) and os.stat(core).st_size,
        )

    def runtime(self) -> Runtime:
        # Its import may load an extension through an entry point, which must not meet a half-imported runtime.
        import torch  # noqa: F401

        return super().runtime()

    def include_dirs(self) -> list[str]:
        return [f"{self.folder}/include", f"{self.folder}/include/torch/csrc/api/include"]

    def library_dirs(self) -> list[str]:
        return [f"{self.folder}/lib"]

    def global_libraries(self) -> list[str]:
        return [f"{self.folder}/lib/libtorch_global_deps.so"]

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        as_extension = [f"-DTORCH_EXTENSION_NAME={request.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        flags = [] if request.style.executable else as_extension
        if language != "c":
            flags.append("-std=c++20" if self._version >= _FIRST_WITH_CXX20 else "-std=c++17")
        if language == "cuda":
            flags += (
                NVCC_FLAGS if request.style.framework_cudaflags is None else request.style.framework_cudaflags
            )
        return flags

    def link_flags(self, request: Request) -> list[str]:
        flags = [f"-L{self.folder}/lib", "-lc10", "-ltorch_cpu", "-ltorch"]
        if request.style.executable:
            return [*flags, *_platform.linker().run_path(f"{self.folder}/lib")]
        return [*flags, "-ltorch_python"]

    def cuda_link_flags(self) -> list[str]:
        return [f"-L{self.folder}/lib", "-lc10_cuda", "-ltorch_cuda"]

    def lacks_cuda(self) -> str | None:
        return (
            None
            if self.cuda_version
            else f"torch {self._label} is built without CUDA. Install a CUDA build of it."
        )

    def builder_source(self) -> str:
        """Returns the text of torch.utils.cpp_extension, whose import would ask for CUDA."""
        try:
            with open(f"{self.folder}/utils/cpp_extension.py", encoding="utf-8") as file:
                return file.read()
        except OSError:
            return ""

    def gpu_names(self) -> dict[str, str]:
        table = self.builder_source().partition("named_arches = ")[2].partition("supported_arches")[0]
        pairs = re.findall(r"""['"]([A-Za-z+]+)['"][,:] ['"]([\w.;+]+)['"]""", table)
        return {name.lower(): codes.replace(";", " ") for name, codes in pairs}

    def cmake_variables(self) -> dict[str, str]:
        return {
            "Torch_DIR": f"{self.folder}/share/cmake/Torch",
            "Caffe2_DIR": f"{self.folder}/share/cmake/Caffe2",
        }

    def stability(self, imports: Collection[str]) -> Stability | None:
        from opkiln._frameworks.torch.stable import stability

        return stability(imports, self.folder, _OLDEST, self._version)

    def inspect(self, binary: Binary) -> dict[str, Any]:
        from opkiln._frameworks.torch.registrations import registrations

        imported = {symbol.name for symbol in binary.dynamic if not symbol.defined}
        return {
            **({"own openmp": True} if imported >= _WITH_ANOTHER_OPENMP else {}),
            "module": binary.module_name(),
            "dispatcher": registrations(binary, f"{self.folder}/include/torch/library.h"),
        }
