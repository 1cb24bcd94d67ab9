"""Reads from a library's imports whether it keeps to torch's stable ABI, and from which version on."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Collection

from opkiln import _platform
from opkiln._frameworks.binary import Stability
from opkiln._platform.binary import BinaryError

_SHIM = ("aoti_torch_", "torch_")
_OF_TORCH = re.compile(r"_Z.*(?<!\d)(3c10|2at|5torch|6caffe2)|THP[A-Z]")
# torch has copies of parts of libstdc++, which the linker meets first.
_OF_THE_RUNTIME = re.compile(r"_Z(T[VIST]|N[KRO]*)?(S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z[dn][law]|__cxa_")
_HEADERS = ("stable/c/*.h", "inductor/aoti_torch/c/*.h", "inductor/aoti_torch/generated/*.h")
_LINE = re.compile(r"(?m)^[ \t]*#[ \t]*(if|endif)(.*)|//.*|\b((?:aoti_)?torch_\w+)\s*\(")
_Version = tuple[int, ...]


def stability(
    imports: Collection[str], folder: str, oldest: _Version, installed: _Version
) -> Stability | None:
    """Returns None for a library that calls nothing in torch. `imports` leaves out those of the C and C++ runtimes."""
    shims = {name for name in imports if name.startswith(_SHIM)}
    ties = set(filter(_OF_TORCH.match, imports))
    if shims and not ties:  # torch's libraries also export what they bundle, such as BLAS
        ties = _exported_by_torch(
            {name for name in imports if not _OF_THE_RUNTIME.match(name)} - shims, folder
        )
    if ties or not shims:
        return Stability(None, sorted(ties)) if ties else None
    known = _first_versions(folder)
    # One that the installed headers lack is from a later torch.
    first = {name: known.get(name, (installed[0], installed[1] + 1)) for name in shims}
    needed = max(oldest, *first.values())
    return Stability(
        "{}.{}".format(*needed), sorted(name for name in shims if first[name] == needed > oldest)
    )


def _exported_by_torch(names: Collection[str], folder: str) -> set[str]:
    found = set()
    for path in (
        path for name in ("c10", "torch") for path in glob.glob(f"lib/lib{name}*.so", root_dir=folder)
    ):
        with contextlib.suppress(OSError, BinaryError), _platform.open_binary(f"{folder}/{path}") as library:
            found |= {name for name in names if library.exports(name)}
    return found


def _first_versions(folder: str) -> dict[str, _Version]:
    """Returns the first version of each stable function. Its declaration stands inside a test for that version."""
    top, found = f"{folder}/include/torch/csrc", {}
    for path in (path for pattern in _HEADERS for path in glob.glob(pattern, root_dir=top)):
        guards: list[_Version] = [(0, 0)]
        with open(os.path.join(top, path), encoding="utf-8") as file:
            for directive, condition, name in _LINE.findall(file.read()):
                if directive == "if":
                    tested = re.search(r">= *TORCH_VERSION_(\d+)_(\d+)", condition)
                    guards.append((int(tested[1]), int(tested[2])) if tested else (0, 0))
                elif directive:
                    guards.pop()
                elif name:
                    found[name] = max(guards)
    return found
