"""Real CUDA packages. Each function returns folders for PYTHONPATH, and a program that builds and imports one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests import corpus
from tests.contents import contents_of
from tests.support import write


def deepspeed():
    return (
        corpus.installed("deepspeed", "deepspeed==0.20.3", options=["--no-deps", "--no-build-isolation"]),
        corpus.installed("deepspeed-needs", "einops", "hjson", "msgpack", "py-cpuinfo", "pydantic", "tqdm"),
    )


def fused_adam(scratch):
    return (
        deepspeed(),
        """
        import os, torch
        os.environ["DS_ACCELERATOR"] = "cuda"
        from deepspeed.ops.op_builder import FusedAdamBuilder
        # Its builder asks the GPU, of which there may be none.
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda.get_device_capability = lambda device=None: (8, 0)
        torch.cuda.get_device_properties = lambda device=None: type("Properties", (), {"major": 8})
        print("fused_adam has its operators" * callable(FusedAdamBuilder().load(verbose=False).multi_tensor_adam))
    """,
    )


def cpu_adam(scratch):
    return (
        deepspeed(),
        """
        import os, torch
        os.environ["DS_ACCELERATOR"] = "cpu"
        from deepspeed.ops.op_builder import CPUAdamBuilder
        print("cpu_adam has its operators" * callable(CPUAdamBuilder().load(verbose=False).adam_update))
    """,
    )


def gsplat(scratch):
    folders = (
        corpus.installed("gsplat", "gsplat==1.5.3", options=["--no-deps"]),
        corpus.installed("gsplat-needs", "jaxtyping", "rich"),
    )
    return (
        folders,
        """
        import os
        os.environ["MAX_JOBS"] = "2"  # its own default of 10 takes more memory than a small machine has
        from gsplat.cuda._backend import _C
        print("gsplat has its operators" * callable(_C.rasterize_to_pixels_3dgs_fwd))
    """,
    )


def from_setup_py(scratch, name, check):
    """`check` uses a kernel for the CPU, which the libraries have too."""
    root, module = corpus.sources(name, copy_to=scratch / name), name.replace("-", "_")
    return (
        [root],
        f"""
        import os, runpy, sys
        os.chdir({str(root)!r})
        os.environ["FORCE_ONLY_CUDA"], sys.argv = "1", ["setup.py", "-q", "build_ext", "--inplace"]
        runpy.run_path("setup.py", run_name="__main__")
        import torch, {module}
        print("{module} has its operators" * ({check}))
    """,
    )


def torch_cluster(scratch):
    check = "torch_cluster.knn(torch.tensor([[0.0], [5.0]]), torch.tensor([[4.0]]), 1).tolist() == [[0], [1]]"
    return from_setup_py(scratch, "torch-cluster", f"{check} and torch_cluster.cuda_version > 0")


def torch_scatter(scratch):
    check = (
        "torch_scatter.scatter_max(torch.tensor([2, 7, 1]), torch.tensor([0, 0, 1]))[0].tolist() == [7, 1]"
    )
    return from_setup_py(scratch, "torch-scatter", f"{check} and torch_scatter.cuda_version > 0")


def torchsort(scratch):
    ranks = "torchsort.soft_rank(torch.tensor([[8.0, 0, 5, 3]]), regularization_strength=1e-2).tolist()"
    return from_setup_py(
        scratch, "torchsort", f"{ranks} == [[4, 1, 3, 2]] and 'torchsort.isotonic_cuda' in sys.modules"
    )


PROGRAMS = {
    "fused_adam": fused_adam,
    "cpu_adam": cpu_adam,
    "gsplat": gsplat,
    "torchsort": torchsort,
    "torch-cluster": torch_cluster,
    "torch-scatter": torch_scatter,
}


class Build(NamedTuple):
    said: str
    seconds: float
    processor_seconds: float
    contents: set[str]


def build(name, *command):
    """Builds, imports and tries a package for sm_80 with every cache empty. `command` stands before its program."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        folders, program = PROGRAMS[name](scratch)
        argv = [sys.executable, *command, write(scratch / "main.py", program)]
        # A cache this small gets no precompiled headers, whose process would outlive the folder.
        environment = {**corpus.beside_cuda_torch(scratch, *folders), "OPKILN_CACHE_SIZE": "1000M"}
        start, before = time.perf_counter(), os.times()
        done = subprocess.run(argv, cwd=scratch, env=environment, capture_output=True, text=True)
        seconds, processor_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
        assert done.returncode == 0 and done.stdout.endswith("has its operators\n"), done.stdout + done.stderr
        libraries = [path for path in scratch.rglob("*.so") if not path.is_symlink()]
        return Build(done.stderr, seconds, processor_seconds, contents_of(libraries))


def contents_by_torch(name, built=None):
    """What torch's own builder makes of a package. That takes it many minutes, and so is kept."""

    def keep(folder):
        return write(folder / "contents", "\n".join((built or build(name)).contents))

    return set(corpus.once(f"{name}-by-torch", keep).read_text().splitlines())
