"""The compatibility record that travels with a library, and the verdict on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opkiln import _host
from opkiln._records import NamedTuple, TypedDict

RECORD_FORMAT = 1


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
    companions: list[str]
    """Libraries that it needs, which lie beside it."""
    contents: dict[str, Any]
    """What the adapter found in the library before it was stripped."""


class Library(NamedTuple):
    path: str
    digest: str
    record: Record
    origin: str


class Host(NamedTuple):
    facts: Mapping[str, str]
    machine: str
    python: str
    glibc: str | None
    cpu: frozenset[str]


def host_for(record: Record, facts: Mapping[str, str]) -> Host:
    """This machine, measured only as far as `record` asks."""
    features: frozenset[str] = frozenset()
    if record["cpu"]:
        from opkiln._host import cpu

        features = cpu.features()
    return Host(facts, _host.machine(), _host.python_abi(), _host.glibc(), features)


def objections(record: Record, host: Host) -> list[str]:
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
    return reasons


def _admits(built: str, installed: str) -> bool:
    if built.startswith(">="):
        return version_numbers(built[2:]) <= version_numbers(installed.lstrip(">="))
    return built == installed


def version_numbers(version: str) -> tuple[int, ...]:
    """(2, 34) for "2.34" and for "GLIBC_2.34"."""
    return tuple(int(part) for part in version.rpartition("_")[2].split(".") if part.isdecimal())
