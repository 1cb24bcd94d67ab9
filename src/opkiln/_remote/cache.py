"""Moves libraries between the remote and the local store."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from opkiln._base.settings import Settings
from opkiln._cache import digest
from opkiln._cache.publish import publish, work_folder
from opkiln._cache.store import RESULTS_PER_KEY, Store
from opkiln._formats import Entry, Result
from opkiln._remote import entries
from opkiln._remote.address import Refused, RemoteError, parse_address
from opkiln._remote.bucket import TooLarge
from opkiln._remote.forked import open_bucket
from opkiln._remote.keys import Keys

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)
"""What reading an entry that no opkiln wrote may raise."""
_INDEX_WRITES = 5


class RemoteCache:
    """Raises RemoteError if the remote fails. What is wrong with one entry goes to `complain`."""

    def __init__(self, settings: Settings, writes: bool, complain: Callable[[str], None]) -> None:
        if not settings.remote:
            raise RemoteError("OPKILN_REMOTE is not set. Set it to a bucket's URL or a shared folder.")
        address = parse_address(settings.remote)
        self.title, self._is_site = address.title, address.kind == "site"
        self._keys, self._complain = Keys(settings), complain
        self.bucket = open_bucket(address, self._keys.are_required, writes)

    def require_writing(self) -> None:
        if self._is_site:
            raise RemoteError(
                f"{self.title} is a site, which is read-only. Push to the bucket or folder behind it."
            )
        if self._keys.why_not_signing:
            raise self._keys.why_not_signing
        if not self._keys.trust(self._keys.signer):
            raise RemoteError(
                f"nothing is pushed to {self.title}, since OPKILN_TRUSTED_KEYS would not accept it. "
                "Set OPKILN_SIGNING_KEY to one of those keys, or stop pushing."
            )

    def every_key(self) -> list[str]:
        if self._is_site:
            raise RemoteError(f"{self.title} is a site, which cannot be listed. Name a TARGET.")
        names = self.bucket.names_in(entries.index_path("").rstrip("/"))
        return [name for name in names if re.fullmatch(f"[0-9a-f]{{{digest.LENGTH}}}", name)]

    def entries_of(self, key: str) -> Iterator[Entry]:
        """Yields the key's entries that are whole and trusted, newest first."""
        try:
            found = self.bucket.get(entries.index_path(key), entries.LARGEST_INDEX)
            lines = entries.read_index(found.data)[:RESULTS_PER_KEY] if found else []
        except ValueError as error:
            return self.reject(entries.index_path(key), error)
        # Lines of other signers are no fault, as long as there is a trusted one.
        for line in [line for line in lines if self._keys.trust(line.signer)] or lines:
            try:
                if not line.is_whole(key):
                    raise ValueError("its checksum is wrong")
                if not line.is_accepted(key, self._keys):
                    raise ValueError("no trusted key has signed it for this request")
                entry = line.entry()
            except MALFORMED as error:
                self.reject(entries.index_path(key), error)
            else:
                yield entry

    def reject(self, path: str, error: Exception) -> None:
        reason = error if type(error) in (ValueError, TooLarge) else "it is malformed"
        self._complain(
            f"{path} of {self.title} is not used: {reason}. Push that library again, or delete the object."
        )

    def pull_all(self, key: str, store: Store) -> Iterator[Result]:
        """Pulls the key's entries and yields their results. What the store has already stays as it is."""
        whole = (result for result in store.results(key) if not any(store.damage(result)))
        held = {
            digest.of_value(entries.entry_for(result, store.path(result["artifact"]))): result
            for result in whole
        }
        for entry in reversed(list(self.entries_of(key))):
            if result := held.get(digest.of_value(entry)) or self.pull(key, entry, store):
                yield result

    def pull(self, key: str, entry: Entry, store: Store, request: object = None) -> Result | None:
        """Puts an entry's library in the store and returns its result, or None if its pack is gone or damaged."""
        path = entries.pack_path(entry)
        with work_folder(store) as work:
            packed = f"{work}/.pack"
            try:
                # gzip adds a little to what does not compress.
                if not self.bucket.download(path, entries.size_of(entry) * 101 // 100 + 1024, packed):
                    raise ValueError("it is gone")
                files = entries.unpack(entry["files"], packed, work)
                data = {"record": entry["record"], "request": request, "pulled": True}
                label = entry["record"]["name"]
                return publish(store, key, entry["inputs"], "libraries", label, files, data, entry["variant"])
            except MALFORMED as error:
                self.reject(path, error)
                return None

    def push(self, key: str, result: Result, store: Store) -> None:
        """Uploads a result's pack and then its index line, so that an index never names what is not there."""
        folder = store.path(result["artifact"])
        entry = entries.entry_for(result, folder)
        if entries.size_of(entry) > entries.LARGEST_LIBRARY:
            return self._complain(
                f"{entry['record']['name']} is too large for {self.title}. Build it without -g."
            )
        line = entries.line_for(key, entry, self._keys)
        self.bucket.put(entries.pack_path(entry), entries.pack(entry, folder))
        for _ in range(_INDEX_WRITES):
            refusal = None
            try:
                found = self.bucket.get(entries.index_path(key), entries.LARGEST_INDEX)
                earlier = entries.read_index(found.data) if found else []
            except Refused as error:  # if it is only missing, it can be created
                found, earlier, refusal = None, [], error
            except ValueError:
                return self.bucket.put(entries.index_path(key), entries.write_index([line]))
            if line in earlier:
                return None
            kept = [
                old
                for old in earlier
                if old.is_whole(key) and (old.subject, old.signer) != (line.subject, line.signer)
            ]
            if self.bucket.replace(
                entries.index_path(key), entries.write_index([line, *kept][:RESULTS_PER_KEY]), found
            ):
                return None
        raise refusal or RemoteError(
            f"{self.title} kept changing while {entry['record']['name']} was pushed. Push again."
        )
