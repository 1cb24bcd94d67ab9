"""The compatibility record that travels with a library, and the verdict on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opkiln import _host
from opkiln._records import NamedTuple, TypedDict

RECORD_FORMAT = 1
CUDA_FACT = "CUDA"
"""The major version of a framework's CUDA build."""


class CudaRecord(TypedDict):
    toolkit: str | None
    asked: list[str]
    """The architectures that were listed for the build; empty if opkiln chose them."""
    codes: list[str]
    """Read from the library itself: `sm_90` is machine code, `compute_90` is PTX."""


class Record(TypedDict):
    format: int
    name: str
    file: str
    framework: str
    facts: dict[str, str]
    """What the framework's adapter needs to be equal, such as its version. ">=1.2" admits later ones."""
    machine: str
    python: str | None
    """None if the library calls nothing in Python."""
    glibc: str | None
    libstdcxx: list[str] | None
    """The newest symbol version that it needs, and a symbol of that version."""
    cpu: list[str]
    cuda: CudaRecord | None
    preloads: list[str]
    """Sanitizer runtimes, which end the process unless it was started with them."""
    soname: str | None
    needs: list[str]
    """The sonames of the extensions that it depends on."""
    companions: list[str]
    """Libraries that it needs, which lie beside it."""
    contents: dict[str, Any]
    """What the adapter found in the library before it was stripped."""


class Library(NamedTuple):
    path: str
    digest: str
    record: Record
    origin: str
    pin: object = None
    """Keeps it in the cache for as long as this is referred to."""


class Host(NamedTuple):
    facts: Mapping[str, str]
    machine: str
    python: str
    glibc: str | None
    cpu: frozenset[str]
    gpus: tuple[tuple[int, int], ...] = ()
    """The compute capabilities of the visible ones."""
    driver: tuple[int, int] | None = None
    """The newest CUDA version that the driver knows."""


def host_for(record: Record, facts: Mapping[str, str]) -> Host:
    """This machine, measured only as far as `record` asks."""
    features: frozenset[str] = frozenset()
    if record["cpu"]:
        from opkiln._host import cpu

        features = cpu.features()
    host = Host(facts, _host.machine(), _host.python_abi(), _host.glibc(), features)
    if record["cuda"]:
        from opkiln._host import gpu

        return host._replace(gpus=gpu.visible(), driver=gpu.driver())
    return host


def objections(record: Record, host: Host, every_gpu: bool = False) -> list[str]:
    """Every reason why a library cannot load on `host`; empty if it can."""
    if record["machine"] != host.machine:
        return [f"built for {record['machine']}, but this machine is {host.machine}"]
    reasons = [
        f"built for {name} {built.lstrip('>=')}, but {host.facts.get(name, 'none').lstrip('>=')} is installed"
        for name, built in record["facts"].items()
        if not _admits(built, host.facts.get(name, ""))
    ]
    if record["python"] not in (None, host.python):
        reasons.append(f"built for {record['python']}, but this Python is {host.python}")
    if record["glibc"] and version_numbers(record["glibc"]) > version_numbers(host.glibc or "0"):
        reasons.append(f"needs glibc {record['glibc']}, but this machine has {host.glibc or 'no glibc'}")
    if missing := [feature for feature in record["cpu"] if feature not in host.cpu]:
        reasons.append(f"uses {', '.join(missing)}, which this CPU lacks")
    if record["cuda"] and record["cuda"]["codes"]:
        unserved = {gpu: why for gpu in host.gpus if (why := _why_not(record["cuda"], gpu, host.driver))}
        if every_gpu or len(unserved) == len(set(host.gpus)):
            reasons += dict.fromkeys(unserved.values())
    return reasons


def merit(record: Record, host: Host) -> tuple[int, ...]:
    """Orders libraries that can all load: machine code before PTX, then the higher CPU level."""
    direct = 0
    if record["cuda"]:
        from opkiln._spec.targets import runs_on

        machine_code = [code for code in record["cuda"]["codes"] if code.startswith("sm_")]
        direct = sum(any(runs_on(code, gpu) for code in machine_code) for gpu in host.gpus)
    return direct, len(record["cpu"])


def _why_not(built: CudaRecord, gpu: tuple[int, int], driver: tuple[int, int] | None) -> str | None:
    from opkiln._spec.targets import runs_on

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


def _admits(built: str, installed: str) -> bool:
    if built.startswith(">="):
        return version_numbers(built[2:]) <= version_numbers(installed.lstrip(">="))
    return built == installed


def version_numbers(version: str) -> tuple[int, ...]:
    """(2, 34) for "2.34" and for "GLIBC_2.34"."""
    return tuple(int(part) for part in version.rpartition("_")[2].split(".") if part.isdecimal())
