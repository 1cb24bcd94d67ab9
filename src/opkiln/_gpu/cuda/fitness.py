"""Which of NVIDIA's GPUs and drivers can run a library's code."""

from __future__ import annotations

from opkiln._base.namedtuple import NamedTuple
from opkiln._formats import CudaRecord, version_numbers
from opkiln._spec.architectures import split_code


class CudaGpus(NamedTuple):
    capabilities: tuple[tuple[int, int], ...]
    driver: tuple[int, int] | None
    """The newest CUDA version that the driver knows."""

    def __bool__(self) -> bool:
        return bool(self.capabilities)

    def incompatibilities(self, built: CudaRecord, every_gpu: bool) -> list[str]:
        gpus = set(self.capabilities if built["codes"] else ())
        unserved = {gpu: why for gpu in sorted(gpus) if (why := _why_not(built, gpu, self.driver))}
        return list(dict.fromkeys(unserved.values())) if every_gpu or len(unserved) == len(gpus) else []

    def served_by(self, built: CudaRecord) -> list[str]:
        return [code for code in built["codes"] if any(runs_on(code, gpu) for gpu in self.capabilities)]

    def rank(self, built: CudaRecord) -> int:
        """Counts the GPUs that get machine code, and so need no compile of PTX."""
        machine_code = [code for code in built["codes"] if code.startswith("sm_")]
        return sum(any(runs_on(code, gpu) for code in machine_code) for gpu in self.capabilities)


def runs_on(code: str, gpu: tuple[int, int]) -> bool:
    is_ptx, built, suffix = split_code(code)
    if suffix == "a":
        return built == gpu
    return built <= gpu and (built[0] == gpu[0] or (is_ptx and not suffix))


def _why_not(built: CudaRecord, gpu: tuple[int, int], driver: tuple[int, int] | None) -> str | None:
    usable = [code for code in built["codes"] if runs_on(code, gpu)]
    if not usable:
        return (
            f"has code for {', '.join(built['codes'])}, and none of it runs on this sm_{gpu[0]}{gpu[1]} GPU"
        )
    toolkit = version_numbers(built["toolkit"] or "0")
    if driver and driver[0] < toolkit[0]:
        return f"built with CUDA {built['toolkit']}, but the driver supports only {driver[0]}.{driver[1]}"
    if driver and driver < toolkit and all(code.startswith("compute_") for code in usable):
        return (
            f"has only PTX of CUDA {built['toolkit']} for this sm_{gpu[0]}{gpu[1]} GPU, "
            f"and the driver reads PTX up to {driver[0]}.{driver[1]}"
        )
    return None
