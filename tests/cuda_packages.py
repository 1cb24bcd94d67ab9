"""Real CUDA packages. Each function returns folders for PYTHONPATH, and a program that builds and imports one."""

from tests import corpus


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


def torch_cluster(scratch):
    root = corpus.sources("torch-cluster", copy_to=scratch / "torch-cluster")
    return (
        [root],
        f"""
        import os, runpy, sys
        os.chdir({str(root)!r})
        os.environ["FORCE_ONLY_CUDA"], sys.argv = "1", ["setup.py", "-q", "build_ext", "--inplace"]
        runpy.run_path("setup.py", run_name="__main__")
        import torch, torch_cluster
        # Each of its CUDA libraries has the CPU's kernel too.
        nearest = torch_cluster.knn(torch.tensor([[0.0], [5.0]]), torch.tensor([[4.0]]), 1)
        print("torch_cluster has its operators" * (nearest.tolist() == [[0], [1]] and torch_cluster.cuda_version > 0))
    """,
    )


PROGRAMS = {"fused_adam": fused_adam, "gsplat": gsplat, "torch-cluster": torch_cluster}
