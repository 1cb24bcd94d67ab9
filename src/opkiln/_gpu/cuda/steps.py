"""Runs nvcc's commands one by one: the host's and each GPU's side by side, sliced, and cached by their inputs."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from opkiln._cache import digest
from opkiln._gpu.cuda.recipe import Device, Recipe
from opkiln._gpu.protocols import StepRunner

# The front ends, and the launch stubs that they write, use these without the source naming them.
IMPLIED = (
    "dim3 uint3 size_t threadIdx blockIdx blockDim gridDim warpSize cudaStream_t CUstream_st cudaError_t cudaSuccess "
    "cudaKernel_t cudaLaunchKernel cudaLaunchKernel_ptsz __cudaPushCallConfiguration __cudaPopCallConfiguration "
    "__cudaGetKernel __cudaLaunchKernel __cudaLaunchKernel_ptsz __cudaLaunchKernel_helper cudaTextureObject_t "
    "cudaSurfaceObject_t cudaLaunchDevice cudaLaunchDeviceV2 cudaGetParameterBuffer cudaGetParameterBufferV2 "
    "__cudaCDP2LaunchDevice __cudaCDP2LaunchDeviceV2 __cudaCDP2GetParameterBuffer __cudaCDP2GetParameterBufferV2 "
    "__cudaCDP2LaunchDeviceV2_ptsz __nv_lambda_preheader_injection forward move"
)
_STUBS, _FATBIN, _MODULE_ID = "device.stub.c", "device.fatbin.c", "module_id"
# What launches a template kernel unless the device's front end has instantiated it too.
_NO_KERNEL = b"::cudaLaunchKernel(0, 0, 0, 0, 0, 0);"
_OWN_PATH = re.compile(rb'(?m)(?<=")[^"\n]*/(%s"$)' % _STUBS.encode())
_DATA = re.compile(r'^asm\(\n"\.section \.nv_fatbin,.*?^"\.text\\n"\);\n', re.M | re.S)


def compile_with_nvcc(steps: StepRunner, recipe: Recipe, name: str) -> Sequence[str]:
    """Returns a source's objects."""
    host, folders = steps.folder(), [steps.folder() for _ in recipe.devices]

    def read_for_device(device: Device, folder: str) -> list[str] | None:
        steps.preprocess(device.preprocess, f"{folder}/device.ii")
        return steps.slice(f"{folder}/device.ii", True, [IMPLIED])

    pairs = list(zip(recipe.devices, folders, strict=True))
    _, *registered = steps.together(
        lambda: steps.preprocess(recipe.preprocess, f"{host}/host.ii"),
        *(functools.partial(read_for_device, *pair) for pair in pairs),
    )
    written = steps.together(
        *(functools.partial(_compile_for_device, steps, *pair) for pair in pairs[:1]),
        functools.partial(_translate_for_host, steps, recipe, host, registered[recipe.stub_device]),
        *(functools.partial(_compile_for_device, steps, *pair) for pair in pairs[1:]),
    )
    # nvcc has one front end name the module for all. Here each does so itself, so that none waits unless they differ.
    module = Path(host, _MODULE_ID).read_bytes()
    if any(Path(folder, _MODULE_ID).read_bytes() != module for folder in folders):
        written = steps.together(
            *(functools.partial(_compile_for_device, steps, *pair, module) for pair in pairs)
        )
    bundle(steps, recipe, {old: new for files in written for old, new in files.items()}, f"{host}/{_FATBIN}")
    includes = [f"{host}/{_STUBS}", f"{host}/{_FATBIN}"]
    stubs = Path(folders[recipe.stub_device], _STUBS).read_bytes()
    Path(host, _STUBS).write_bytes(_OWN_PATH.sub(rb"\1", stubs))
    data = _set_data_apart(steps, recipe, Path(host, _FATBIN), name)
    return [*steps.compile_generated(recipe.host, f"{host}/host.cpp", includes), *data]


def assemble(steps: StepRunner, device: Device, ptx: str) -> dict[str, str]:
    """Runs ptxas for each real architecture. Returns the files, the PTX among them, by the names that nvcc has."""
    files = {name: f"{steps.folder()}/device.cubin" for name in device.assemblers}
    steps.together(
        *(
            functools.partial(steps.run_cached, [*argv, ptx, "-o", files[name]], [ptx], [files[name]])
            for name, argv in device.assemblers.items()
        )
    )
    return {device.ptx: ptx, **files}


def bundle(steps: StepRunner, recipe: Recipe, files: Mapping[str, str], output: str) -> None:
    """Runs fatbinary. It writes `output` as C, and the same without its `.c` as binary."""
    argv = [word for word in recipe.fatbinary if not word.startswith(("--create", "--embedded-fatbin"))]
    pieces = (word.partition(",file=") for word in argv)
    argv = [start + mark + (files[name] if mark else "") for start, mark, name in pieces]
    steps.run([*argv, f"--create={output.removesuffix('.c')}", f"--embedded-fatbin={output}"], [output])


def _compile_for_device(
    steps: StepRunner, device: Device, folder: str, name: bytes | None = None
) -> dict[str, str]:
    text, ptx, stubs, module = (
        f"{folder}/{name}" for name in ("device.ii", "device.ptx", _STUBS, _MODULE_ID)
    )
    files = ["--include_file_name", _FATBIN, "--module_id_file_name", module]
    files += ["--gen_c_file_name", f"{folder}/device.c", "--gen_device_file_name", f"{folder}/device.gpu"]
    files += ["--stub_file_name", stubs, text, "-o", ptx]
    if name is None:
        steps.run_cached([*device.cicc, "--gen_module_id_file", *files], [text], [ptx, stubs, module])
    else:
        Path(module).write_bytes(name)
        steps.run_cached([*device.cicc, *files], [text, module], [ptx, stubs])
    steps.require_complete(ptx)
    return assemble(steps, device, ptx)


def _translate_for_host(
    steps: StepRunner, recipe: Recipe, folder: str, registered: list[str] | None
) -> dict[str, str]:
    text, output, module = (f"{folder}/{name}" for name in ("host.ii", "host.cpp", _MODULE_ID))
    is_sliced = registered is not None and steps.slice(text, False, [IMPLIED, *registered]) is not None
    # Without the kernels' bodies, what only they use would seem unused. cicc reports what truly is.
    quiet = ["--diag_suppress=177,550"] if is_sliced else []
    files = [
        "--gen_c_file_name",
        output,
        "--stub_file_name",
        _STUBS,
        "--gen_module_id_file",
        "--module_id_file_name",
    ]
    steps.run_cached([*recipe.cudafe, *quiet, *files, module, text], [text], [output, module])
    if registered is not None:
        code = Path(output).read_bytes()
        Path(output).write_bytes(code.replace(_NO_KERNEL, steps.trap.encode()))
    return {}


def _set_data_apart(steps: StepRunner, recipe: Recipe, fatbin: Path, name: str) -> list[str]:
    """Moves the device code into an object of its own, so that the host's object outlasts an edit to a kernel."""
    text = fatbin.read_text(encoding="utf-8")
    if not (data := _DATA.search(text)):  # relocatable code, which nvlink seeks in the host's object
        return []
    symbol, source = f"opkiln_fatbin_{digest.of_value(name)[:16]}", Path(steps.folder(), "opkiln_fatbin.cpp")
    rest = re.sub(r"fatbinData\[\d+\]", "fatbinData[]", text.replace(data[0], ""))
    fatbin.write_text(rest.replace("fatbinData", symbol), encoding="utf-8")
    label = f'".globl {symbol}\\n.hidden {symbol}\\n{symbol}:'
    source.write_text(data[0].replace('"fatbinData:', label), encoding="utf-8")
    output = str(source.with_suffix(".o"))
    steps.run([*recipe.host, "-g0", "-fno-lto", "-w", "-c", str(source), "-o", output], [output])
    return [output]
