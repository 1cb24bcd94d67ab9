"""Reads and writes a remote's objects through obstore. Every call ends by a deadline."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opkiln._formats import REMOTE_LAYOUT
from opkiln._remote.address import Address, NoAnswer, Refused, RemoteError

_T = TypeVar("_T")

DEADLINE_SECONDS = 10.0
# A transfer gets this much more time for its size.
SLOWEST_BYTES_PER_SECOND = 2**20
_LISTING_SECONDS = 300
_CHUNK = 2**20
_RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=DEADLINE_SECONDS),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=2), "base": 2},
}
_NO_BUCKET = "NoSuchBucket|ContainerNotFound"
_FORBIDDEN = r"\b403 |Permission ?[Dd]enied"
_BAD_CREDENTIALS = (
    r"\b401 |Unauthenticated|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken"
    "|InvalidSecurity|RequestTimeTooSkewed|AuthenticationFailed"
)
_NO_THREAD = "needs a thread, and none can be started. Raise the limit on processes (ulimit -u, pids.max)"
_CAUSES = {
    r"spawn (?:worker )?thread|os error 11\b|code: 11\b": _NO_THREAD,
    _NO_BUCKET: "has no such bucket. Create it, or correct OPKILN_REMOTE",
    f"{_FORBIDDEN}|{_BAD_CREDENTIALS}": "refused access. Check the credentials and their rights",
    "PanicException": "has a malformed endpoint or credential. Give the endpoint a scheme, and drop any newline",
    "without LOCATION": "is in another region. Set AWS_REGION",
    "(?i)certificate": "has a certificate that this machine does not trust. See SSL_CERT_FILE",
    r"(?i)credential|token request|/api/token|oauth2/token": "needs credentials, and none were found. Set them",
    "(?i)dns error|ConnectError|connection refused": "cannot be reached. Check its address and the network",
    "No space left|Read-only file system": "is full or read-only. Make room, or stop pushing",
}


class TooLarge(ValueError):
    pass


class Found(NamedTuple):
    data: bytes
    modified: float
    version: dict[str, str]


class Bucket:
    """Raises RemoteError."""

    def __init__(self, address: Address, may_be_exposed: bool, writes: bool) -> None:
        self._title = address.title
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError:
            raise RemoteError(
                f"{address.title} needs obstore. Run `pip install '.[remote]'` in opkiln's clone."
            ) from None
        self._taken = (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError)
        self._is_folder = address.kind == "folder"
        self._store: Any = self._call(lambda: _open(obstore.store, address, may_be_exposed, writes))

    def get(self, path: str, limit: int) -> Found | None:
        """Reads a small object, or returns None if there is none. Raises TooLarge and Refused."""

        def read() -> Found:
            result = self._store.get(path)
            meta = result.meta
            version = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
            return Found(b"".join(_chunks(result, limit)), meta["last_modified"].timestamp(), version)

        return self._unless_absent(read)

    def download(self, path: str, limit: int, into: str) -> bool:
        """Saves an object as the file `into`, or returns False if there is none. Raises TooLarge and Refused."""
        result = self._unless_absent(lambda: self._store.get(path))
        if result is None:
            return False
        # Each megabyte has its own deadline, so that a stalled transfer of a large file ends soon too.
        chunks = _chunks(result, limit)
        with open(into, "wb") as file:
            while chunk := self._call(lambda: next(chunks, b""), _CHUNK):
                file.write(chunk)
        return True

    def put(self, path: str, data: bytes) -> None:
        self._call(lambda: self._store.put(path, data), len(data))

    def replace(self, path: str, data: bytes, earlier: Found | None) -> bool:
        """Writes and returns True if the object is still `earlier`, or absent, as far as the store can check."""
        mode = "create" if earlier is None else "overwrite" if self._is_folder else earlier.version

        def write() -> bool:
            try:
                self._store.put(path, data, mode=mode)
            except self._taken:
                return False
            except Exception:
                # Servers without conditional writes, and folders without hard links, fail in many ways.
                # A race costs only a compile, and any other fault shows again in the plain write.
                if earlier is None:
                    with contextlib.suppress(Exception):
                        self._store.head(path)
                        return False
                self._store.put(path, data)
            return True

        return self._call(write, len(data))

    def delete(self, path: str) -> None:
        self._unless_absent(lambda: self._store.delete(path))

    def names_in(self, folder: str) -> list[str]:
        found = self._call(
            lambda: self._store.list(folder).collect(), _LISTING_SECONDS * SLOWEST_BYTES_PER_SECOND
        )
        return sorted(item["path"].rpartition("/")[2] for item in found)

    def _unless_absent(self, action: Callable[[], _T]) -> _T | None:
        def attempt() -> _T | None:
            try:
                return action()
            except FileNotFoundError as error:
                if re.search(_NO_BUCKET, str(error)):
                    raise
                return None
            except Exception as error:
                text = f"{type(error).__name__} {error}"
                if not re.search(_FORBIDDEN, text) or re.search(_BAD_CREDENTIALS, text):
                    raise
                raise Refused(
                    f"{self._title} refused access to an entry, which may only be missing. "
                    "Grant the rights to get and to list, and check the credentials."
                ) from None

        return self._call(attempt)

    def _call(self, action: Callable[[], _T], size: int = 0) -> _T:
        """Runs `action` in a thread that is left behind at the deadline.

        A hung mount or search for credentials heeds no timeout.
        """
        results: list[_T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(action())
            except BaseException as error:  # a panic in obstore is no Exception
                errors.append(error)

        seconds = DEADLINE_SECONDS + size / SLOWEST_BYTES_PER_SECOND
        start_thread(run, self._title).join(seconds)
        if results:
            return results[0]
        if not errors:
            raise NoAnswer(
                f"{self._title} did not answer within {seconds:.0f} s. Check the server and the network."
            )
        raise (
            errors[0]
            if isinstance(errors[0], TooLarge | Refused)
            else RemoteError(f"{self._title} {_cause_of(errors[0])}.")
        )


def start_thread(work: Callable[[], None], title: str = "the remote cache") -> threading.Thread:
    thread = threading.Thread(target=work, name="opkiln-remote", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise RemoteError(f"{title} {_NO_THREAD}.") from None
    return thread


def _open(stores: Any, address: Address, may_be_exposed: bool, writes: bool) -> Any:
    advice = "Set OPKILN_TRUSTED_KEYS, or"
    if address.kind == "folder":
        if not os.path.isdir(address.location) and not writes:
            raise RemoteError("is no folder. Mount it, or correct OPKILN_REMOTE")
        os.makedirs(address.location, exist_ok=True)
        top = Path(address.location)
        folders = [top, *top.glob(REMOTE_LAYOUT), *top.glob(f"{REMOTE_LAYOUT}/*")]
        if not may_be_exposed and any(os.stat(folder).st_mode & stat.S_IWOTH for folder in folders):
            raise RemoteError(
                f"can be written by any user, and its code would be run. {advice} run chmod -R o-w on it"
            )
        return stores.LocalStore(address.location)
    if address.is_exposed and not may_be_exposed:
        raise RemoteError(f"is plain HTTP, so anyone on the way could change its code. {advice} use https")
    # Plain HTTP is used only where the URL, or an endpoint's variable, says so.
    options: dict[str, object] = {
        "timeout": timedelta(hours=2),
        "allow_http": not address.location.startswith("https"),
    }
    if address.kind == "bucket":
        return stores.from_url(address.location, client_options=options, retry_config=_RETRIES)
    if address.authorization:
        options["default_headers"] = {"Authorization": address.authorization}
    return stores.HTTPStore(address.location, client_options=options, retry_config=_RETRIES)


def _chunks(result: Any, limit: int) -> Iterator[bytes]:
    for chunk in result.stream(min_chunk_size=_CHUNK):
        limit -= len(chunk)
        if limit < 0:
            raise TooLarge("it is larger than it may be")
        yield bytes(chunk)


def _cause_of(error: BaseException) -> str:
    """Words an error's cause anew, since obstore quotes URLs and the server's answers, which may hold secrets."""
    if isinstance(error, RemoteError):
        return str(error)
    text = f"{type(error).__name__} {error}"
    if cause := next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)), None):
        return cause
    status = re.search(r"status(?: code)?: (\d{3})", text)
    return f"failed ({f'HTTP {status[1]}' if status else type(error).__name__}). Check the server and its settings"
