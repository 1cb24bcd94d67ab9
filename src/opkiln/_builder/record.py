"""Makes a library's compatibility record from the file itself."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from opkiln import _gpu, _platform
from opkiln._formats import EMULATOR_FACT, EMULATOR_SYMBOL, RECORD_FORMAT, Record, gpu_record, version_numbers
from opkiln._frameworks import Framework
from opkiln._frameworks.binary import Binary
from opkiln._platform.binary import BinaryError


def describe(
    name: str,
    path: str,
    framework: Framework,
    objects: Mapping[str, str] = {},
    cpu: Iterable[str] = (),
    macros: Mapping[str, str | None] | None = None,
    vendors: Iterable[str] = _gpu.VENDORS,
) -> Record:
    """Returns the record of the library at `path`: what it needs of a machine, and what it contains.

    `objects` maps each of its objects to the name of its source. `vendors` are those whose GPU code it may have.
    """
    with _platform.read_library(path) as library:
        machine, dynamic, static = library.machine, library.dynamic_symbols(), library.static_symbols()
        imports = [(version, symbol) for _, version, symbol in library.versioned_imports()]
        soname, needed = library.soname(), library.needed()
    gpu_records = (
        gpu_record(vendor, None, [], codes)
        for vendor in vendors
        if (codes := _gpu.vendor(vendor).codes_in(path))
    )
    versioned = {symbol for _, symbol in imports}
    stability = framework.stability([s.name for s in dynamic if not s.defined and s.name not in versioned])
    oldest, tied_by = stability and stability.oldest, set()
    ties = set(stability.symbols if stability and not oldest else ())
    for object_path, source in objects.items():
        with (
            contextlib.suppress(BinaryError),
            _platform.open_binary(object_path) as unit,
        ):  # -flto may give bitcode
            static += (symbols := unit.static_symbols())
            tied_by |= {source} if ties.intersection(symbol.name for symbol in symbols) else set()
    facts = {**framework.facts, **({framework.name: f">={oldest}"} if oldest else {})}
    glibc = _newest(imports, "GLIBC_")
    uses_python = any(not symbol.defined and symbol.name.startswith(("Py", "_Py")) for symbol in dynamic)
    is_emulated = any(symbol.defined and symbol.name == EMULATOR_SYMBOL for symbol in dynamic)
    return {
        "format": RECORD_FORMAT,
        "name": name,
        "file": os.path.basename(path),
        "framework": framework.name,
        "facts": facts | ({EMULATOR_FACT: "1"} if is_emulated else {}),
        "machine": machine,
        "python": _platform.python_abi() if uses_python else None,
        "glibc": glibc[0].removeprefix("GLIBC_") if glibc else None,
        "libstdcxx": _newest(imports, "GLIBCXX_"),
        "cpu": sorted(set(cpu)),
        "cuda": next(gpu_records, None),
        "preloads": [name for name in needed if re.match(r"lib(clang_rt\.)?(hw)?[at]san\b", name)],
        "soname": soname,
        "needs": [],
        "companions": [],
        "contents": framework.inspect(Binary(name, dynamic, static, macros))
        | ({"tied by": sorted(tied_by)} if tied_by else {}),
    }


def _newest(imports: Sequence[tuple[str, str]], family: str) -> list[str] | None:
    candidates = [[version, symbol] for version, symbol in imports if version.startswith(family)]
    return max(candidates, key=lambda pair: (version_numbers(pair[0]), pair[1]), default=None)
