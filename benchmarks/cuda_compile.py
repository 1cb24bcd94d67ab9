"""A .cu file that includes torch/extension.h: opkiln's whole build beside nvcc with torch's headers and flags."""

import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.common import heading, measure, show
from opkiln._frameworks import find_framework
from opkiln._spec.request import Request
from opkiln._toolchain.toolkit import find_toolkit
from tests import corpus
from tests.support import AS_IF_TORCH_HAD_CUDA

# A CPU build of torch lacks the one header that configuring it for CUDA writes.
NO_CONFIGURATION = "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"

if __name__ == "__main__":
    torch = find_framework("torch")
    nvcc = find_toolkit("torch", torch.cuda_version)[0].require()
    source = str(corpus.sources("torchsort") / "torchsort/isotonic_cuda.cu")
    flags = [
        *torch.compile_flags(Request("bench", "torch", "/"), "cuda"),
        "-O3",
        NO_CONFIGURATION,
        "-Xcompiler",
        "-fPIC",
    ]
    flags += [
        word
        for folder in (*torch.include_dirs(), sysconfig.get_path("include"))
        for word in ("-isystem", folder)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        argv = [
            *nvcc,
            *flags,
            "-gencode=arch=compute_90,code=sm_90",
            "-w",
            "-c",
            source,
            "-o",
            Path(scratch, "a.o"),
        ]
        subprocess.run(argv, check=True)
        stock = time.perf_counter() - start
        ours = measure(
            f"import opkiln, time\n{AS_IF_TORCH_HAD_CUDA}\nstart = time.perf_counter()\n"
            f"opkiln.Extension('bench', [{source!r}], framework='torch', cuda_archs='9.0', "
            f"cudaflags=[{NO_CONFIGURATION!r}]).build()\n"
            "print(time.perf_counter() - start)",
            scratch,
        )
    heading("torchsort's CUDA kernel, for sm_90", "nvcc")
    show("first build, every cache empty", "s", stock, ours, 1.7)
