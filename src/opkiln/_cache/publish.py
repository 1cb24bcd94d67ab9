"""Private work folders, and the move of finished files from them into the store."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._cache import digest
from opkiln._cache.inputs import no_files
from opkiln._cache.pins import Pin
from opkiln._cache.store import Store
from opkiln._formats import Inputs, Result

CONTENTS = ".contents"
TALLY = "tally"
WORK_PIN = ".pin"


class Artifact(NamedTuple):
    name: str
    """Its folder within the store: kind/digest."""
    digests: dict[str, str]
    pin: Pin


@contextlib.contextmanager
def work_folder(store: Store) -> Iterator[str]:
    folder, process = store.make_folder("tmp", os.urandom(digest.LENGTH // 2).hex()), os.getpid()
    try:
        marker = Path(folder, WORK_PIN)
        store.retrying(lambda: marker.write_text(os.uname().nodename, encoding="utf-8"))
        with Pin(str(marker)):
            yield folder
    finally:
        if process == os.getpid():  # not a forked child on its way out
            shutil.rmtree(folder, ignore_errors=True)


def add_artifact(store: Store, kind: str, label: str, files: Sequence[str]) -> Artifact:
    """Moves `files` from a work folder into one that is named by their content, and appears whole."""
    digests = {os.path.basename(file): digest.of_file(file)[0] for file in files}
    name = f"{kind}/{digest.of_value(digests)}"
    staged = Path(files[0]).with_name(os.urandom(8).hex())
    staged.mkdir()
    staged.chmod(store.mode())
    (staged / CONTENTS).write_text(json.dumps({"label": label, "files": digests}), encoding="utf-8")
    for file in files:
        os.replace(file, staged / os.path.basename(file))
    for path in staged.iterdir():
        with open(path, "rb") as opened:
            os.fchmod(opened.fileno(), store.mode() & (0o777 if path.stat().st_mode & 0o100 else 0o666))
            if path.name != CONTENTS:
                os.fsync(opened.fileno())
    return Artifact(name, digests, store.retrying(lambda: _move_in(store, staged, name, digests)))


def _move_in(store: Store, staged: Path, name: str, digests: dict[str, str]) -> Pin:
    folder, first = store.path(name), next(iter(digests))
    try:
        pin, size = Pin(str(staged / first)), sum(path.stat().st_size for path in staged.iterdir())
        store.make_folder(os.path.dirname(name))
        os.replace(staged, folder)
        add_to_tally(store, size)
    except OSError:
        if not os.path.isdir(folder):
            raise
        # It is there already. Its whole files stay, since another process may have them mapped.
        for file in (CONTENTS, *digests):
            if not _has_digest(
                f"{folder}/{file}", digests.get(file) or digest.of_file(str(staged / file))[0]
            ):
                os.replace(shutil.copy(staged / file, staged.with_suffix(".copy")), f"{folder}/{file}")
        pin = Pin(f"{folder}/{first}")
        with contextlib.suppress(PermissionError):  # another user's
            os.utime(folder)
    for file in digests:  # a pruner may have been in the middle of it
        os.stat(f"{folder}/{file}")
    return pin


def _has_digest(path: str, wanted: str) -> bool:
    try:
        return digest.of_file(path)[0] == wanted
    except OSError:
        return False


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
    """Moves `files` into the store, and notes in the key's manifest that `inputs` gave them."""
    return remember(store, key, inputs, add_artifact(store, kind, label, files), data, variant)


def remember(
    store: Store, key: str, inputs: Inputs, artifact: Artifact, data: Any, variant: Sequence[str]
) -> Result:
    """Notes in the key's manifest that these inputs gave this artifact."""
    products = no_files()
    products["files"] = {f"<artifact>/{name}": [content, None] for name, content in artifact.digests.items()}
    result: Result = {
        "inputs": inputs,
        "artifact": artifact.name,
        "products": products,
        "variant": [*variant],
        "data": data,
    }
    store.remember(key, result)
    add_to_tally(store, len(json.dumps(result)))
    return result


def add_to_tally(store: Store, size: int) -> None:
    """Adds `size` to the store's running total, which spares each build a walk over the whole store."""
    with contextlib.suppress(OSError):
        descriptor = os.open(store.path(TALLY), os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "wb") as file:
            file.write(b"%d\n" % size)
