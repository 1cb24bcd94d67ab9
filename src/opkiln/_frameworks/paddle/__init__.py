"""PaddlePaddle: custom operators made with PD_BUILD_OP."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from opkiln._errors import LoadError
from opkiln._frameworks import modules
from opkiln._frameworks.base import Framework, Opened, Setting, assignments_in, package_folder
from opkiln._host import linker
from opkiln._spec.request import Request
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary
    from opkiln._frameworks.recipe import HeaderRecipe


class Adapter(Framework):
    name = "paddle"
    folder: str
    distribution = "paddlepaddle"
    uses_python = True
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

    def compile_flags(self, request: Request, language: str) -> list[str]:
        flags = ["-DPADDLE_WITH_CUSTOM_KERNEL", f"-DPADDLE_EXTENSION_NAME={request.name}"]
        if self.cuda_version and request.cuda == "required":
            flags.append("-DPADDLE_WITH_CUDA")
        if language == "cuda":
            flags += ["-DEIGEN_USE_GPU", "-DNVCC", "--expt-relaxed-constexpr"]
        return flags if language == "c" else [*flags, "-D_GLIBCXX_USE_CXX11_ABI=1", "-std=c++17"]

    def link_flags(self, request: Request) -> list[str]:
        return [
            *(f"-L{folder}" for folder in self.library_dirs()),
            "-Wl,--push-state,--no-as-needed",
            "-l:libpaddle.so",
            "-Wl,--pop-state",
        ]

    def lacks_cuda(self) -> str | None:
        return None if self.cuda_version else "this Paddle is built without CUDA. Install paddlepaddle-gpu."

    def cmake_variables(self) -> dict[str, str]:
        return {
            "PADDLE_INCLUDE_DIRS": ";".join(self.include_dirs()),
            "PADDLE_LIBRARY": f"{self.folder}/base/libpaddle.so",
        }

    def header_recipe(self) -> HeaderRecipe:
        from opkiln._frameworks.recipe import HeaderRecipe, Overlay

        needs_more = (
            r"\b(pir|drr|py)\b|pybind|PYBIND|^_?Py[A-Z_]|^REGISTER_IR|^V?LOG$|^D?CHECK(_[A-Z]{2})?$|^FLAGS_"
        )
        return HeaderRecipe(
            overlays=(Overlay(os.path.join(os.path.dirname(__file__), "lean"), unless=needs_more),),
            doors={"paddle/extension.h": "paddle/extension.h"},
            namespaces=("paddle", "phi", "common", "std"),
            # The full header brings many of the system's too, so nearly any name may be missing.
            doubtful_macros=r"(?!PADDLE_(WITH|ON|NO|EXTENSION)_|(defined|__cplusplus|_OPENMP|__CUDACC__|__CUDA_ARCH__|OPKILN_WITH_CUDA)$)",
            usual_source='#include "paddle/extension.h"\n',
        )

    def inspect(self, binary: Binary) -> dict[str, Any]:
        found = (re.fullmatch(r"_ZL\d+__op_meta_info_(\w+)__", symbol.name) for symbol in binary.static)
        operators = sorted({match[1] for match in found if match})
        registers = any(
            not s.defined and s.name.startswith("_ZN6paddle17OpMetaInfoBuilderC") for s in binary.dynamic
        )
        # None: it has some, but was stripped of their names.
        return {
            "module": modules.module_name(binary),
            "operators": operators or (None if registers else []),
        }

    def prepare(self) -> None:
        import paddle  # noqa: F401

    def claims(self, library: Library) -> Collection[str]:
        return [_claim(name) for name in library.record["contents"]["operators"] or ()]

    def open(self, library: Library, setting: Setting) -> Opened:
        from paddle.base import core
        from paddle.base.framework import OpProtoHolder

        from opkiln._frameworks.paddle.wrapper import wrap

        contents = library.record["contents"]
        known = OpProtoHolder.instance().op_proto_map
        adopted = linker.is_loaded(library.path)
        if not adopted:
            _require_free(library, setting, known)
        # Paddle's own dlopen binds lazily, so a missing symbol would kill the process at the first call.
        linker.open_library(library.path)
        added = core.load_op_meta_info_and_register_op(library.path) if contents["operators"] != [] else []
        OpProtoHolder.instance().update_op_proto(added)
        operators = contents["operators"] or added or (_named_in(library, known) if adopted else [])
        module = modules.import_module(library) if contents["module"] else None

        def find(name: str) -> Any:
            return wrap(name) if name in operators else getattr(module, name)

        names = [*operators, *(modules.public_names(module) if module else ())]
        return Opened(names, find, "Define it with PD_BUILD_OP.", module, list(map(_claim, operators)))


def _require_free(library: Library, setting: Setting, known: Collection[str]) -> None:
    operators = library.record["contents"]["operators"]
    if operators is not None:
        taken = [name for name in operators if name in known]
    else:
        from opkiln._host.trial import abort_message

        aborts = abort_message(library.path) is not None
        taken = (_named_in(library, known) or ["(its name was stripped)"]) if aborts else []
    if taken:
        claim = _claim(taken[0])
        raise LoadError(
            f"it registers {claim}, which {setting.owner_of(claim) or 'Paddle or other code'} "
            "has registered in this process, and Paddle would abort. "
            "Load only one of the two, or rename the operator. After an edit, restart the process."
        )


def _named_in(library: Library, known: Collection[str]) -> list[str]:
    """The registered custom operators whose names are in a stripped library."""
    from paddle.base import core

    from opkiln._host.literals import Literals

    def is_custom(name: str) -> bool:
        try:
            core.eager._get_custom_operator_inplace_map(name)
        except (ValueError, RuntimeError):
            return False
        return True

    literals = Literals(library.path)
    return [name for name in known if literals.has_start_of(name) and is_custom(name)]


def _claim(name: str) -> str:
    return f"the operator {name!r}"
