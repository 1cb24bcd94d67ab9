"""Where the dynamic linker of this process looks for libraries, and what it has already."""

from __future__ import annotations

import ctypes
import os
import re
import struct

from opkiln import _platform

CACHE = "/etc/ld.so.cache"
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_TOKEN = re.compile(r"\$(?:(ORIGIN|LIB|PLATFORM)\b|\{(ORIGIN|LIB|PLATFORM)\})")


def program() -> str:
    return os.path.realpath("/proc/self/exe")


def mapped_code() -> list[str]:
    """Returns the program and the libraries that this process has loaded."""
    rows = (line.split(maxsplit=5) for line in os.fsdecode(_read("/proc/self/maps")).split("\n"))
    return list(dict.fromkeys(row[5] for row in rows if len(row) == 6 and "x" in row[1] and row[5][0] == "/"))


def variable_at_start(name: str) -> str:
    """Returns a variable as it was at start: the dynamic linker does not see a later change to os.environ."""
    entries = os.fsdecode(_read("/proc/self/environ")).split("\0")
    return next((entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}=")), "")


def split_path(value: str) -> list[str]:
    return re.split("[:;]", value) if value else []


def preloads() -> list[str]:
    listed = f"{variable_at_start('LD_PRELOAD')} {os.fsdecode(_read('/etc/ld.so.preload'))}"
    return listed.replace(":", " ").split()


def is_chosen_by_the_user(path: str) -> bool:
    folders = split_path(variable_at_start("LD_LIBRARY_PATH"))
    return path in preloads() or os.path.dirname(path) in (folder.rstrip("/") for folder in folders)


def default_folders() -> list[str]:
    library = _library_folder()
    return list(dict.fromkeys((f"/{library}", f"/usr/{library}", "/lib", "/usr/lib")))


def located(path: str) -> str:
    """Resolves every link in a path but the file's own: for a linked library, $ORIGIN is the folder of the link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def expand(entry: str, owner: str) -> str:
    """Expands the tokens in a search path entry of the file `owner`. An empty entry means the working directory."""
    values = {"ORIGIN": os.path.dirname(owner), "LIB": _library_folder(), "PLATFORM": _platform.machine()}
    return _TOKEN.sub(lambda match: values[match[1] or match[2]], entry) or "."


def cached_libraries() -> dict[str, list[str]]:
    """Returns ldconfig's files for each name, of any architecture, best first."""
    data = _read(CACHE)
    data = data[data.find(_CACHE_MAGIC) :] if _CACHE_MAGIC in data else b""  # an older format may come first
    rows = data[48 : 48 + 24 * int.from_bytes(data[20:24], "little")]
    # One character a byte, so that the offsets hold.
    text = data.decode("ascii", "surrogateescape")
    found: dict[str, list[str]] = {}
    for name, path in struct.iter_unpack("<4xII12x", rows[: len(rows) - len(rows) % 24]):
        found.setdefault(text[name : text.find("\0", name)], []).append(text[path : text.find("\0", path)])
    return found


def is_global(symbol: str) -> bool:
    """Returns whether this process offers a symbol to every library, as those loaded with RTLD_GLOBAL do."""
    lookup = ctypes.CDLL(None).dlsym
    lookup.restype = ctypes.c_void_p
    return bool(lookup(ctypes.c_void_p(ctypes.CDLL(None)._handle), os.fsencode(symbol)))


def _library_folder() -> str:
    multiarch = f"lib/{_platform.machine()}-linux-gnu"
    return multiarch if os.path.isdir(f"/usr/{multiarch}") else "lib64"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
