"""Every shape that opkiln stores, and its version.

What a release has stored must open in all later ones. So a key keeps its spelling, and a reader gives a
key that is added later its default.
"""

from __future__ import annotations

from typing import Any, NotRequired

from opkiln._base.namedtuple import NamedTuple, TypedDict

CACHE_LAYOUT = "v1"
PCH_SPECS = "orders"
"""The folder of the cache that describes the precompiled headers of recent builds."""
REMOTE_LAYOUT = "v1"
RECORD_FORMAT = 1
LABEL_FORMAT = 1
RECORDING_FORMAT = 1
EMULATOR_FACT, EMULATOR_SYMBOL = "CUDA emulator", "opkiln_emulator_fault"
CUDA_FACT = "CUDA"
"""Among a record's facts, the major version of a framework's CUDA build."""

_FIRST_RECORD_KEYS = {
    "format", "name", "file", "framework", "facts", "machine", "python", "glibc", "libstdcxx", "cpu", "cuda",
    "preloads", "soname", "needs", "companions", "contents",
}  # fmt: skip


class CudaRecord(TypedDict):
    toolkit: str | None
    asked: list[str]
    """The architectures that were listed for the build; empty if opkiln chose them."""
    codes: list[str]
    """Read from the library itself: `sm_90` is machine code, `compute_90` is PTX. AMD's are such as `gfx942`."""
    vendor: NotRequired[str]
    """Absent for NVIDIA."""


class Record(TypedDict):
    """What a library needs of a machine. It travels with the library, and is looser than the key."""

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
    """The bundled libraries: it needs them, and they lie beside it."""
    contents: dict[str, Any]
    """What the adapter found in the library before it was stripped."""


class Library(NamedTuple):
    """A stored library, as a load finds it."""

    path: str
    digest: str
    record: Record
    origin: str
    pin: object = None
    """Keeps it in the cache for as long as this is referred to."""


class Built(NamedTuple):
    library: Library
    current: bool
    """False if an input changed during the build. Such a library is not remembered."""
    torn_by: str | None = None
    """A file of which its objects may have different versions. Such a library must not be used."""


class FileState(TypedDict):
    files: dict[str, list[Any]]
    """By path with placeholders: digest and fingerprint. An empty digest says only that the file exists."""
    absent: dict[str, list[Any]]
    """By folder: the names that were sought there in vain, joined by "/", and its fingerprint."""


class Inputs(TypedDict):
    project: FileState
    toolchain: FileState
    """The compiler and the headers and libraries of the system. They leave with the compiler."""
    drivers: list[str]
    """Those files of `toolchain` that are the compiler's commands."""
    queries: dict[str, str]
    """What a build system asked of the machine, and a digest of the answer. See `answer_to`."""
    root: str | None
    """The project's folder, if its sources spell it out: then a copy reads the original's files."""


class Result(TypedDict):
    """One line of a manifest: with these inputs, a key gave this artifact."""

    inputs: Inputs
    artifact: str
    """Its folder within the store: kind/digest."""
    products: FileState
    variant: list[str]
    """What else tells this result from others of its key: its GPU architectures."""
    data: Any


class Label(TypedDict):
    """The prebuilt.json beside a library in a wheel."""

    format: int
    digest: str
    """Of the library's file, as it was built."""
    identity: str
    """The digest that the store gave it, with its record and bundled libraries."""
    size: int
    declaration: dict[str, str]
    flags: str
    """A digest of CXXFLAGS and the like, so that a wheel gathers only builds that were made alike."""
    inputs: Inputs
    """Only the files that the wheel ships."""
    record: Record


class Entry(TypedDict):
    """One library in an index of the remote cache."""

    inputs: Inputs
    variant: list[str]
    record: Record
    files: dict[str, tuple[int, str]]
    """By name, in the pack's order: size and SHA-256."""


def read_record(stored: Any) -> Record:
    """Returns a record from another machine. It ignores unknown keys, and raises ValueError for another format."""
    if not 1 <= stored["format"] <= RECORD_FORMAT or _FIRST_RECORD_KEYS - stored.keys():
        raise ValueError("its record is of an unknown format")
    record: Record = stored
    return record


def gpu_record(vendor: str, toolkit: str | None, asked: list[str], codes: list[str]) -> CudaRecord:
    record: CudaRecord = {"toolkit": toolkit, "asked": asked, "codes": codes}
    if vendor != "cuda":
        record["vendor"] = vendor
    return record


def vendor_in(built: CudaRecord) -> str:
    return built.get("vendor", "cuda")


def version_numbers(version: str) -> tuple[int, ...]:
    """Returns (2, 34) for "2.34" and for "GLIBC_2.34"."""
    return tuple(int(part) for part in version.rpartition("_")[2].split(".") if part.isdecimal())
