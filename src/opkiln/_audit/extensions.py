"""Libraries that opkiln made. The loader opens an extension's dependencies first, so they need no search path."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opkiln import _gpu
from opkiln._audit.environment import open_native
from opkiln._spec.exports import export_header

_SONAME = re.compile(r"libopkiln-(\w+)-[0-9a-f]+\.so")


def extension_in(path: str) -> str | None:
    """Returns the name of the extension that a library was built as, or None if it is not one."""
    if not (file := open_native(path)):
        return None
    with file:
        match = _SONAME.fullmatch(file.soname() or "")
    return match[1] if match else None


@contextlib.contextmanager
def generated_headers(path: str) -> Iterator[list[str]]:
    """Yields a folder with the export header that the library's public headers include, if it is an extension."""
    if not (name := extension_in(path)):
        yield []
        return
    with tempfile.TemporaryDirectory(prefix="opkiln-audit-") as folder:
        # A sibling's header is named after the extension that it came from.
        for end in (match.start() for match in re.finditer("_|$", name)):
            file_name, text = export_header(name[:end])
            Path(folder, file_name).write_text(text, encoding="utf-8")
        yield [folder]


def vendors_library(user: str, name: str) -> list[str]:
    """Returns the library of a GPU toolkit that the loader would open for an extension which lacks it."""
    with contextlib.suppress(KeyError, TypeError, AttributeError, ImportError):
        if built := record_beside(user)["cuda"]:
            return list(filter(None, [_gpu.vendor_of(built).runtime_library(name, built)]))
    return []


def record_beside(path: str) -> Any:
    """Returns the record that opkiln has stored with a library, unchecked, or an empty one."""
    for name in ("record.json", "prebuilt.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            stored = json.loads(Path(path).with_name(name).read_bytes())
            record = stored.get("record", stored)
            if record["file"] == os.path.basename(path):
                return record
    return {}


def dependency_near(user: str, soname: str) -> list[str]:
    """Returns the files of that soname in the same cache, or among the same package's prebuilt libraries."""
    if not (match := _SONAME.fullmatch(soname)):
        return []
    folder, found = glob.escape(os.path.dirname(user)), []
    for pattern in (f"{folder}/../*/{match[1]}.so", f"{folder}/../../{match[1]}/*/{match[1]}.so"):
        for file in filter(None, map(open_native, glob.glob(pattern))):
            with file:
                found += [os.path.normpath(file.path)] if file.soname() == soname else []
    return found
