"""The file of `opkiln run --record`: a title line, and then a line of JSON for each extension that was used."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from opkiln import _gpu, _platform
from opkiln._base.errors import DeclarationError, UnavailableError
from opkiln._base.forks import holding_forks
from opkiln._base.log import warn_once
from opkiln._cache import digest
from opkiln._cache.path_map import PathMap
from opkiln._formats import RECORDING_FORMAT, Record
from opkiln._spec.request import FRAMEWORKS, Audience, CMakeProject, Package, Request, Style
from opkiln._target import find_framework
from opkiln._target.cpu import best_level
from opkiln._toolchain import commands, flags

MOST_BYTES = 256 * 2**20
_TITLE = b'{"opkiln recording": '
_IN_THE_KEY = (
    *commands.FLAG_VARIABLES, *commands.SEARCH_VARIABLES, *commands.OTHER_VARIABLES,
    "OPKILN_DEBUG", "OPKILN_EMULATE", "OPKILN_FAST_HEADERS", "OPKILN_SANITIZE",
)  # fmt: skip
_PATHS = ("sources", "include_dirs", "library_dirs", "public_headers")
_FLAGS = ("cflags", "cxxflags", "cudaflags", "ldflags")
_lock = threading.Lock()
_known: dict[str, tuple[int, set[bytes]]] = {}
"""For each file, how far this process has read it, and the lines up to there."""


def is_recording(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_TITLE)) == _TITLE


def note(path: str, used: Sequence[tuple[Request, Record]] = ()) -> None:
    """Starts the file if it is new, and adds a request unless it is there. Its dependencies come before it."""
    _platform.require_linux("recording a run")
    import fcntl

    line = json.dumps(_entry(path, used), sort_keys=True).encode() + b"\n" if used else b""
    try:
        # A child that was forked meanwhile would hold both locks.
        with holding_forks(), _lock, open(path, "a+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                file.write(_TITLE + b"%d}\n" % RECORDING_FORMAT)
                _known.pop(path, None)
            file.seek(0)
            _require_title(path, file)
            position, lines = _known.get(path, (0, set()))
            file.seek(position)
            lines.update(file)
            _known[path] = file.tell(), lines
            if line not in lines:
                file.write(line)
    except OSError as error:
        raise DeclarationError(f"cannot record to {path} ({error.strerror}). Choose another file.") from None


def read(path: str) -> list[Request]:
    """Returns the recorded requests, each for the GPUs and the CPU level that it ran on."""
    if os.path.getsize(path) > MOST_BYTES:
        raise DeclarationError(f"{path} is larger than {MOST_BYTES >> 20} MiB. Record into several files.")
    requests = {}
    with open(path, "rb") as file:
        _require_title(path, file)
        for number, line in enumerate(file, 2):
            try:
                # Recordings may have been joined with `cat`.
                if line.strip() and not line.startswith(_TITLE):
                    request = _request_of(path, json.loads(line))
                    requests[request.flattened()] = request
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise DeclarationError(
                    f"line {number} of {path} is damaged. Remove it, or record again."
                ) from None
    return list(requests.values())


def _require_title(path: str, file: BinaryIO) -> None:
    title = file.readline(100).strip()
    if not title.startswith(_TITLE):
        raise DeclarationError(f"{path} exists, and is not a recording. Name another file to record to.")
    if title != _TITLE + b"%d}" % RECORDING_FORMAT:
        raise DeclarationError(
            f"{path} is a recording of a format that needs a newer opkiln. Upgrade opkiln."
        )


def _entry(path: str, used: Sequence[tuple[Request, Record]]) -> dict[str, Any]:
    numbers = {id(request): number for number, (request, _) in enumerate(used)}
    extensions = []
    for request, record in used:
        built = record["cuda"]
        fields = request._asdict() | {
            "depends": [numbers[id(other)] for other in request.depends],
            "cuda": ("required" if built else "off") if request.cuda == "optional" else request.cuda,
            "cuda_archs": built
            and (built["asked"] or _gpu.vendor_of(built).visible_gpus().served_by(built) or built["codes"]),
            "style": request.style._asdict(),
            "audience": best_level(request) if request.cpu_variants else None,
        }
        extensions.append({name: value for name, value in fields.items() if value})
    return {"extensions": extensions, "folders": _folders(path), "environment": _environment(used[-1][0])}


def _folders(path: str) -> dict[str, str]:
    """Returns the folders that may be elsewhere on the machine that builds."""
    return {"prefix": sys.prefix, "recording": os.path.dirname(os.path.abspath(path))}


def _environment(request: Request) -> dict[str, str]:
    """Returns digests, since a variable may hold a secret."""
    values: dict[str, object] = {name: os.environ[name] for name in _IN_THE_KEY if os.environ.get(name)}
    values[f"build of {request.framework}"] = find_framework(request.framework).identity
    return {name: digest.of_value(value)[:8] for name, value in values.items()}


def _request_of(path: str, entry: Mapping[str, Any]) -> Request:
    there, here = PathMap(entry["folders"]), PathMap(_folders(path))
    requests: list[Request] = []
    for fields in entry["extensions"]:
        request = _moved(_parsed(fields, requests), lambda name: here.to_path(there.to_placeholder(name)))
        if any("=native" in word for name in _FLAGS for word in getattr(request, name)):
            warn_once(
                f"{request.name} has a flag for the native CPU or GPU, so it serves only machines like this one."
            )
        requests.append(request)
    try:
        then, now = entry["environment"], _environment(requests[-1])
    except UnavailableError:  # the build reports it
        return requests[-1]
    if changed := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        warn_once(
            f"the recorded run had another {' and '.join(changed)}, so a run like it will not use what is built now. "
            "Build in the environment that the run will have."
        )
    return requests[-1]


def _parsed(fields: Mapping[str, Any], earlier: Sequence[Request]) -> Request:
    values = {name: _tuples(value) for name, value in fields.items()}
    request = Request(
        **values
        | {
            "depends": tuple(earlier[number] for number in values.get("depends", ())),
            "cmake": CMakeProject(*values["cmake"]) if "cmake" in values else None,
            "package": Package(*values["package"]) if "package" in values else None,
            "style": Style(**{name: _tuples(value) for name, value in values["style"].items()}),
            "audience": Audience(cpu_level=values.get("audience"), recorded=True),
        }
    )
    texts = [request.name, request.root, *(text for pair in request.inline for text in pair)]
    texts += [
        word for name in (*_PATHS, *_FLAGS, "libraries", "cuda_archs") for word in getattr(request, name)
    ]
    if not all(isinstance(text, str) for text in texts) or request.framework not in FRAMEWORKS:
        raise ValueError
    return request


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _moved(request: Request, move: Callable[[str], str]) -> Request:
    """Returns the request with each full path that this machine lacks moved along with its folder."""

    def located(path: str) -> str:
        return move(path) if os.path.isabs(path) and not os.path.exists(path) else path

    root = located(request.root)
    # Inline code starts at the run's working directory, and seldom reads anything there.
    root = os.getcwd() if request.inline and not request.sources and not os.path.isdir(root) else root
    changes: dict[str, Any] = {name: tuple(map(located, getattr(request, name))) for name in _PATHS}
    for name in _FLAGS:
        # Mapping also parts an option from its value, which is of no use where nothing moves.
        mapped = flags.with_paths_mapped(getattr(request, name), located)
        changes |= (
            {name: tuple(mapped)} if mapped != flags.with_paths_mapped(getattr(request, name), str) else {}
        )
    package = request.package and request.package._replace(file=located(request.package.file))
    return request._replace(root=root, package=package, **changes)
