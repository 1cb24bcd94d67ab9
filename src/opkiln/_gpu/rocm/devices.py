"""AMD's visible GPUs, read from the kernel's own list, and which code runs on them."""

from __future__ import annotations

import os

from opkiln._base.namedtuple import NamedTuple
from opkiln._formats import CudaRecord

_NODES = "/sys/class/kfd/kfd/topology/nodes"


class RocmGpus(NamedTuple):
    names: tuple[str, ...]
    runtime: str | None
    """The major version of the HIP runtime that a library would get."""

    def __bool__(self) -> bool:
        return bool(self.names)

    def incompatibilities(self, built: CudaRecord, every_gpu: bool) -> list[str]:
        # A library that was built elsewhere names no toolkit, and may bring its own runtime.
        if built["toolkit"] and not self.runtime:
            return ["needs ROCm's runtime, libamdhip64, which is not found: install ROCm, or set ROCM_PATH"]
        if built["toolkit"] and built["toolkit"].partition(".")[0] != self.runtime:
            return [f"built with ROCm {built['toolkit']}, but the runtime here is of ROCm {self.runtime}"]
        gpus = set(self.names if built["codes"] else ())
        unserved = sorted(gpus - set(map(_processor, built["codes"])))
        listed = ", ".join(built["codes"])
        reasons = [f"has code for {listed}, and none of it runs on this {gpu} GPU" for gpu in unserved]
        return reasons if every_gpu or len(unserved) == len(gpus) else []

    def served_by(self, built: CudaRecord) -> list[str]:
        return [code for code in built["codes"] if _processor(code) in self.names]

    def rank(self, built: CudaRecord) -> int:
        return len(self.served_by(built))


def visible() -> tuple[str, ...]:
    nodes = sorted(filter(str.isdecimal, os.listdir(_NODES)), key=int) if os.path.isdir(_NODES) else []
    found = [version for version in map(_version_of, nodes) if version]
    # The first variable is the driver's, and HIP counts among the GPUs that it leaves.
    of_hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for chosen in (os.environ.get("ROCR_VISIBLE_DEVICES"), of_hip):
        if chosen is not None and "GPU-" not in chosen:  # any GPU may be meant by an id
            numbers = [word.strip() for word in chosen.split(",")]
            found = [version for number, version in enumerate(found) if str(number) in numbers]
    pretended = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").split(".")
    if len(pretended) == 3 and all(map(str.isdecimal, pretended)):
        found = [int(pretended[0]) * 10000 + int(pretended[1]) * 100 + int(pretended[2])] * len(found)
    return tuple(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in found)


def _version_of(node: str) -> int:
    """Returns 90010 for gfx90a, and 0 for a CPU or for a GPU that a container hides."""
    try:
        with open(f"{_NODES}/{node}/properties", encoding="ascii") as file:
            return next((int(line.split()[1]) for line in file if line.startswith("gfx_target_version ")), 0)
    except OSError:
        return 0


def _processor(code: str) -> str:
    return code.partition(":")[0]
