"""torchsort's CUDA source with torch.utils.cpp_extension.load and with opkiln. No GPU is needed.

$CLANG names a clang that reads CUDA 13: version 22 or later.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import heading, measure, show
from tests import corpus

SOURCE = "torchsort/isotonic_cuda.cu"
PROGRAM = """
    import json, resource, time, torch
    start = time.perf_counter()
    from {module} import load
    load("bench", [{source!r}]).isotonic_l2
    seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(json.dumps([seconds, memory]))
"""
MODULES = {"torch": "torch.utils.cpp_extension", "opkiln": "opkiln.compat.torch"}


def compare(scratch):
    root = corpus.sources("torchsort", copy_to=scratch / "project")
    variables = corpus.beside_cuda_torch(scratch)

    def once(loader, **extra):
        return measure(
            PROGRAM.format(module=MODULES[loader], source=SOURCE), scratch, root, **variables | extra
        )

    def first(archs):
        for loader in MODULES:
            shutil.rmtree(scratch / loader, ignore_errors=True)
        return zip(*(once(loader, TORCH_CUDA_ARCH_LIST=archs) for loader in MODULES), strict=True)

    def edit(old, new):
        """Waits first for what an earlier build has left to the background."""
        warm = [sys.executable, "-m", "opkiln", "warm", "--recent"]
        subprocess.run(warm, env=variables, check=True, capture_output=True)
        text = (root / SOURCE).read_text()
        assert old in text
        (root / SOURCE).write_text(text.replace(old, new, 1))

    heading("torchsort's .cu", "torch")
    seconds, _ = first("8.0 8.9 9.0")
    show("first build for three GPUs", "s", *seconds, 5)
    edit("", "")
    seconds, memory = first("8.0")
    show("first build for one GPU", "s", *seconds, 4)
    show("peak memory of a compile", "GiB", *memory, 1)
    edit("c[b][i] = 1.0;", "c[b][i] = 1.5;")
    theirs = once("torch")[0]
    show("rebuild after an edit to a kernel", "s", theirs, once("opkiln")[0], 7)
    edit("const int threads = 1024;", "const int threads = 512;")
    show("rebuild after an edit to host code", "s", theirs, once("opkiln")[0], 7)
    if clang := shutil.which(os.environ.get("CLANG", "clang++-22")):
        once("opkiln", CUDACXX=clang)
        edit("c[b][i] = 1.5;", "c[b][i] = 2.5;")
        show("the edit to a kernel, with clang", "s", theirs, once("opkiln", CUDACXX=clang)[0], 15)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch))
