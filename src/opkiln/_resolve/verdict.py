"""The one verdict on whether a library fits. A load, `status` and `explain` all ask `incompatibilities`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from opkiln import _gpu, _platform
from opkiln._base.namedtuple import NamedTuple
from opkiln._formats import EMULATOR_FACT, Library, Record, vendor_in, version_numbers
from opkiln._target import Target

if TYPE_CHECKING:
    from opkiln._gpu.protocols import Gpus


class Need(NamedTuple):
    """What is asked of a library."""

    runs_here: bool = True
    on_every_gpu: bool = False
    checks_cxx_runtime: bool = False
    """A load leaves this to the dynamic linker, since the library may bring its own."""
    checks_cpu: bool = True
    checks_preloads: bool = False
    codes: Sequence[str] = ()
    """GPU architectures that it must have."""
    only_those_codes: bool = False
    serves_later_gpus: bool = False
    linked_to: Sequence[str | None] | None = None
    """The sonames of the extensions that it depends on."""
    vendor: str | None = None
    """Whose GPUs its code must be for, if it has any."""


class Host(NamedTuple):
    """A machine, measured only as far as one record asks."""

    facts: Mapping[str, str]
    machine: str
    python: str
    glibc: str | None
    cpu: Collection[str] = ()
    gpus: Gpus | None = None
    has_cxx_runtime: bool = True
    preloaded: Collection[str] = ()


TO_LOAD = Need(checks_preloads=True)


def need_of(target: Target, origin: str) -> Need:
    """Returns what a target asks of a library from "prebuilt", "cache" or "remote"."""
    request, gpu = target.request, target.gpu
    need = Need(checks_cxx_runtime=True, checks_cpu=not request.audience.cpu_level, vendor=target.vendor)
    if origin == "prebuilt":
        sonames = [dependency.library.record["soname"] for dependency in target.dependencies]
        codes = gpu.listed if gpu and request.audience.recorded else ()
        return need._replace(on_every_gpu=target.can_compile(), linked_to=sonames, codes=codes)
    if target.platform:
        return Need(runs_here=False)
    if gpu and request.audience.wheel:
        return Need(runs_here=False, codes=gpu.listed, only_those_codes=True)
    for_visible_gpus = bool(gpu and not gpu.listed and not gpu.chosen_by_flags)
    # Where the compiler would only make the same file again, the objection is left to the load.
    if not gpu and origin == "cache" and target.can_compile():
        return Need(runs_here=False)
    return need._replace(
        runs_here=origin == "remote" or for_visible_gpus or not target.can_compile(),
        on_every_gpu=for_visible_gpus,
        codes=gpu.listed if gpu else (),
        serves_later_gpus=for_visible_gpus and not request.style.links_framework,  # setuptools will ship it
    )


def judge(record: Record, need: Need, facts: Mapping[str, str]) -> list[str]:
    """Returns every reason why a library does not fit this machine, whose framework has `facts`."""
    return incompatibilities(record, need, _measure(record, need, facts) if need.runs_here else None)


def incompatibilities(record: Record, need: Need, host: Host | None) -> list[str]:
    """Returns every reason why a library does not fit. It reads nothing but its arguments."""
    if built := record["cuda"]:
        codes, vendor = built["codes"], vendor_in(built)
        if need.vendor not in (None, vendor):
            return [
                f"built for {_gpu.VENDORS[vendor]}'s GPUs, and not for {_gpu.VENDORS[str(need.vendor)]}'s"
            ]
        if missing := [code for code in need.codes if codes and code not in codes]:
            return [f"has code for {', '.join(codes)}, but {', '.join(missing)} is asked for"]
        if need.only_those_codes and built["asked"] != list(need.codes):
            return ["was built for other GPUs"]
        if need.serves_later_gpus and codes and not any(code.startswith("compute_") for code in codes):
            return ["has no PTX for later GPUs"]
    reasons = _against_host(record, need, host) if host else []
    if need.linked_to is not None and record["needs"] != need.linked_to:
        reasons.append("linked to another build of an extension that it depends on")
    return reasons


def best(libraries: Sequence[Library]) -> Library | None:
    """Chooses among libraries that all fit: machine code before PTX, then the higher CPU level."""

    def rank(library: Library) -> tuple[int, int]:
        built = library.record["cuda"]
        return _gpu.vendor_of(built).visible_gpus().rank(built) if built else 0, len(library.record["cpu"])

    return max(libraries, key=rank, default=None)


def _against_host(record: Record, need: Need, host: Host) -> list[str]:
    if record["machine"] != host.machine:
        return [f"built for {record['machine']}, but this machine is {host.machine}"]
    if EMULATOR_FACT in record["facts"] and EMULATOR_FACT not in host.facts:
        return ["built with OPKILN_EMULATE=1, so it has no code for a GPU. Build it again without that"]
    reasons = [
        f"built for {name} {built.lstrip('>=')}{' or later' * (built[0] == '>' and name == record['framework'])}, "
        f"but {host.facts.get(name, 'none').lstrip('>=')} is installed"
        for name, built in record["facts"].items()
        if not _admits(built, host.facts.get(name, ""))
    ]
    if record["python"] not in (None, host.python):
        reasons.append(f"built for {record['python']}, but this Python is {host.python}")
    if record["glibc"] and version_numbers(record["glibc"]) > version_numbers(host.glibc or "0"):
        reasons.append(f"needs glibc {record['glibc']}, but this machine has {host.glibc or 'no glibc'}")
    if missing := [feature for feature in record["cpu"] if need.checks_cpu and feature not in host.cpu]:
        reasons.append(f"uses {', '.join(missing)}, which this CPU lacks")
    if record["cuda"] and host.gpus is not None:
        reasons += host.gpus.incompatibilities(record["cuda"], need.on_every_gpu)
    if not reasons and record["libstdcxx"] and not host.has_cxx_runtime:
        reasons.append(f"needs {record['libstdcxx'][0]}, which this machine's libstdc++ lacks")
    return reasons + [
        f"needs {name} to be loaded before all else. Start the program with `opkiln run --sanitize`"
        if "asan" in name and "hwasan" not in name
        else f"needs {name} to be loaded before all else. Start Python with LD_PRELOAD={name}"
        for name in record["preloads"]
        if need.checks_preloads and name not in host.preloaded
    ]


def _measure(record: Record, need: Need, facts: Mapping[str, str]) -> Host:
    if record["machine"] != _platform.machine():
        return Host(facts, _platform.machine(), _platform.python_abi(), None)
    features: Collection[str] = ()
    if record["cpu"]:
        from opkiln._platform import cpu

        features = cpu.features()
    newest = record["libstdcxx"] if need.checks_cxx_runtime else None
    return Host(
        facts,
        _platform.machine(),
        _platform.python_abi(),
        _platform.glibc(),
        features,
        _gpu.vendor_of(record["cuda"]).visible_gpus() if record["cuda"] else None,
        not (newest and _platform.link_map().lacks_version("libstdc++.so.6", *newest)),
        [name for name in record["preloads"] if _platform.loader().is_loaded(name)],
    )


def _admits(built: str, installed: str) -> bool:
    if built.startswith(">="):
        return version_numbers(built[2:]) <= version_numbers(installed.lstrip(">="))
    return built == installed
