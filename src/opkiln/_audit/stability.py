"""Whether libraries keep to their framework's stable ABI, and what ties the others to one version of it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from opkiln._audit.environment import open_native
from opkiln._audit.findings import Stability
from opkiln._frameworks import Framework


def verdicts(paths: Iterable[str], framework: Framework) -> Iterator[Stability]:
    """Yields one for each library or object file that calls the framework."""
    for path in paths:
        if file := open_native(path):
            with file:
                found = framework.stability([item.name for item in file.imports() if not item.version])
                source = file.source_name()
            if found:
                sources = [] if found.oldest else [source] if source else _recorded_sources(path)
                yield Stability(path, framework.name, found.oldest, found.symbols, sources)


def objects_in(folder: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).rglob("*.o"))


def _recorded_sources(path: str) -> list[str]:
    """A linked library no longer says which source uses what. opkiln notes that beside each one that it builds."""
    for name in ("record.json", "prebuilt.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            stored = json.loads(Path(path).with_name(name).read_bytes())
            record = stored.get("record", stored)
            if record["file"] == os.path.basename(path):
                return list(map(str, record["contents"]["tied by"]))
    return []
