"""PaddlePaddle: custom operators made with PD_BUILD_OP."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from opkiln import _platform
from opkiln._frameworks import Framework, assignments_in, package_folder
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary


class Adapter(Framework):
    name = "paddle"
    folder: str
    distribution = "paddlepaddle"
    uses_python = True
    gpu_vendor = "cuda"
    links_cuda = True
    cuda_archs_variable = "PADDLE_CUDA_ARCH_LIST"
    compile_memory = 2**30

    def __init__(self) -> None:
        self.folder = package_folder("paddle", "paddlepaddle")
        build = assignments_in(f"{self.folder}/version/__init__.py")
        release = build["full_version"]
        # Every build from source calls itself 0.0.0, so it is known by its commit.
        self.facts = {
            "paddle": f"{release}+{build.get('commit', '')[:10]}" if release == "0.0.0" else release
        }
        if build.get("cuda_version", "False") != "False":
            self._note_cuda(build["cuda_version"])
        self.identity = (release, build.get("commit"), build.get("cuda_version"))

    def include_dirs(self) -> list[str]:
        top = f"{self.folder}/include"
        like_torch = f"{top}/paddle/phi/api/include/compat"  # Paddle's own ATen, c10 and torch headers
        return [top, f"{top}/third_party", like_torch, f"{like_torch}/torch/csrc/api/include"]

    def library_dirs(self) -> list[str]:
        return [f"{self.folder}/base", f"{self.folder}/libs"]

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        flags = ["-DPADDLE_WITH_CUSTOM_KERNEL", f"-DPADDLE_EXTENSION_NAME={request.name}"]
        if self.cuda_version and with_gpu:
            flags.append("-DPADDLE_WITH_CUDA")
        if language == "cuda":
            flags += ["-DEIGEN_USE_GPU", "-DNVCC", "--expt-relaxed-constexpr"]
        return flags if language == "c" else [*flags, "-D_GLIBCXX_USE_CXX11_ABI=1", "-std=c++17"]

    def link_flags(self, request: Request) -> list[str]:
        return [
            *(f"-L{folder}" for folder in self.library_dirs()),
            *_platform.linker().linked(["-l:libpaddle.so"], always=True),
        ]

    def lacks_cuda(self) -> str | None:
        return None if self.cuda_version else "this Paddle is built without CUDA. Install paddlepaddle-gpu."

    def cmake_variables(self) -> dict[str, str]:
        return {
            "PADDLE_INCLUDE_DIRS": ";".join(self.include_dirs()),
            "PADDLE_LIBRARY": f"{self.folder}/base/libpaddle.so",
        }

    def inspect(self, binary: Binary) -> dict[str, Any]:
        found = (re.fullmatch(r"_ZL\d+__op_meta_info_(\w+)__", symbol.name) for symbol in binary.static)
        operators = sorted({match[1] for match in found if match})
        registers = any(
            not s.defined and s.name.startswith("_ZN6paddle17OpMetaInfoBuilderC") for s in binary.dynamic
        )
        # None: it has some, but was stripped of their names.
        return {
            "module": binary.module_name(),
            "operators": operators or (None if registers else []),
        }
