"""A Python module that needs no framework: pybind11, nanobind or the C API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opkiln._frameworks import Framework
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary


class Adapter(Framework):
    name = "python"
    uses_python = True
    compile_memory = 2**30

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        # Python's own flags allow aliasing, and nanobind's library counts on that.
        return [] if language == "c" else ["-std=c++17", *["-fno-strict-aliasing"] * (language == "c++")]

    def inspect(self, binary: Binary) -> dict[str, Any]:
        return {"module": binary.module_name()}
