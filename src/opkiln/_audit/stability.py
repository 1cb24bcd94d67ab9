"""Whether libraries keep to their framework's stable ABI, and what ties the others to one version of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from opkiln._audit.environment import open_native
from opkiln._audit.extensions import record_beside
from opkiln._audit.findings import AuditError, Stability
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
    paths = sorted(str(path) for path in Path(folder).rglob("*.o") if path.is_file())
    for path in paths:
        data = Path(path).read_bytes()
        if data.startswith(b"BC\xc0\xde") or b"__gnu_lto_slim" in data:
            raise AuditError(
                f"{path} is compiled with -flto, which hides its calls. Audit the linked library instead."
            )
    return paths


def _recorded_sources(path: str) -> list[str]:
    """A linked library no longer says which source uses what. opkiln notes that beside each one that it builds."""
    with contextlib.suppress(KeyError, TypeError):
        return list(map(str, record_beside(path)["contents"]["tied by"]))
    return []
