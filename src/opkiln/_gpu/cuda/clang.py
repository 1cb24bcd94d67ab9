"""Compiles a CUDA source with clang. nvcc still reads the flags, and its ptxas and fatbinary still run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from opkiln._cache import digest
from opkiln._gpu.cuda.recipe import Device, Recipe
from opkiln._gpu.cuda.steps import IMPLIED, assemble, bundle
from opkiln._gpu.protocols import StepRunner

# clang's own header includes these, which newer or smaller toolkits lack.
_STAND_INS = os.path.join(os.path.dirname(__file__), "stand_ins")
_NO_CODE = f"{_STAND_INS}/texture_fetch_functions.h"
_OF_NVCC = re.compile(r"-D(__CUDACC|__NVCC|__CUDA_A|__NV_|CUDA_DOUBLE_MATH)|-frandom-seed")
_FOR_CICC_FLAG = {
    "-ftz=1": "-fgpu-flush-denormals-to-zero",
    "-fmad=0": "-ffp-contract=off",
    "-fast-math": "-fgpu-approx-transcendentals",
    "-generate-line-info": "-gline-directives-only",
}


def compile_with_clang(steps: StepRunner, recipe: Recipe, home: str, name: str) -> Sequence[str]:
    common = [*_flags_of(recipe.preprocess), f"--cuda-path={home}", "-idirafter", _STAND_INS]
    common += ["-Wno-unknown-cuda-version", "-Qunused-arguments", f"-cuid={digest.of_value(name)}"]

    def compile_for_device(device: Device) -> dict[str, str]:
        own = [flag for cicc, flag in _FOR_CICC_FLAG.items() if cicc in device.cicc]
        argv = [*common, "--cuda-device-only", f"--cuda-gpu-arch=sm_{device.number}", "-O3", "-g0", *own]
        return assemble(steps, device, steps.compile_side(argv, ["-S"], True, [IMPLIED])[0])

    def compile_for_host() -> Sequence[str]:
        # With a stand-in for the device code it need not wait for that, and outlasts an edit to a kernel.
        argv = [*common, "--cuda-host-only", f"--cuda-gpu-arch=sm_{recipe.devices[0].number}", "-fno-lto"]
        return steps.compile_side(
            argv, ["-c", "-Xclang", "-fcuda-include-gpubinary", "-Xclang", _NO_CODE], False, [IMPLIED]
        )

    *written, (host, *others) = steps.together(
        *(functools.partial(compile_for_device, device) for device in recipe.devices), compile_for_host
    )
    fatbin, output = (
        f"{folder}/{file}" for folder in [steps.folder()] for file in ("device.fatbin", "unit.o")
    )
    bundle(steps, recipe, {old: new for files in written for old, new in files.items()}, f"{fatbin}.c")
    steps.run(["objcopy", f"--update-section=.nv_fatbin={fatbin}", host, output], [output])
    return [output, *others]


def _flags_of(preprocess: Sequence[str]) -> list[str]:
    """Returns the compiler and the flags of nvcc's preprocessing for the host, without what says that it is nvcc."""
    words = [word for word in preprocess[:-1] if not _OF_NVCC.match(word)]
    for run in (["-E", "-x", "c++"], ["-include", "cuda_runtime.h"]):
        at = next(at for at in range(len(words)) if words[at : at + len(run)] == run)
        del words[at : at + len(run)]
    return words
