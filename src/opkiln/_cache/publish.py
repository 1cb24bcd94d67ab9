"""Private work folders, and the move of finished files from them into the store."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from opkiln._cache import digest
from opkiln._cache.inputs import Inputs, no_facts
from opkiln._cache.pins import pin
from opkiln._cache.store import Result, Store

CONTENTS = ".contents"
TALLY = "tally"
WORK_PIN = ".pin"


@contextlib.contextmanager
def work_folder(store: Store) -> Iterator[str]:
    folder = store.make_folder("tmp", os.urandom(digest.LENGTH // 2).hex())
    try:
        marker = os.path.join(folder, WORK_PIN)
        with open(marker, "x", encoding="utf-8") as file:
            file.write(os.uname().nodename)
        with pin(marker):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def add_artifact(store: Store, kind: str, label: str, files: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Moves `files` into a folder named by their content. Gives that folder and each file's digest."""
    digests = {os.path.basename(file): digest.of_file(file)[0] for file in files}
    artifact = f"{kind}/{digest.of_value(digests)}"
    folder = store.make_folder(*artifact.split("/"))
    # The list comes first, so that pruning knows what to remove even if this process dies.
    store.write_file(artifact, CONTENTS, json.dumps({"label": label, "files": digests}).encode())
    for file in files:
        target = os.path.join(folder, os.path.basename(file))
        with contextlib.suppress(OSError):
            if digest.of_file(target)[0] == digests[os.path.basename(file)]:
                continue  # another process may have it mapped
        with open(file, "rb") as opened:
            found = os.fstat(opened.fileno())
            os.fchmod(opened.fileno(), store.mode() & (0o777 if found.st_mode & 0o100 else 0o666))
            os.fsync(opened.fileno())
        os.replace(file, target)
        add_to_tally(store, found.st_size)
    return artifact, digests


def publish(
    store: Store,
    key: str,
    inputs: Inputs,
    kind: str,
    label: str,
    files: Sequence[str],
    data: Any = None,
    variant: Sequence[str] = (),
) -> Result:
    artifact, digests = add_artifact(store, kind, label, files)
    products = no_facts()
    products["files"] = {f"<artifact>/{name}": [content, None] for name, content in digests.items()}
    result: Result = {
        "inputs": inputs,
        "artifact": artifact,
        "products": products,
        "variant": [*variant],
        "data": data,
    }
    store.remember(key, result)
    add_to_tally(store, len(json.dumps(result)))
    return result


def add_to_tally(store: Store, size: int) -> None:
    """A running total spares each build a walk over the whole store."""
    with contextlib.suppress(OSError):
        descriptor = os.open(store.path(TALLY), os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "wb") as file:
            file.write(b"%d\n" % size)
