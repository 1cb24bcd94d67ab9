"""Ed25519 keys, from OPKILN_SIGNING_KEY and OPKILN_TRUSTED_KEYS. No message shows their values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opkiln._base.settings import Settings
from opkiln._remote.address import RemoteError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PEM = re.compile(r"-----BEGIN [A-Z ]+-----.*?-----END [A-Z ]+-----", re.S)


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._private: Ed25519PrivateKey | None = None
        self.why_not_signing: RemoteError | None = None
        try:
            self._private = (
                _load("OPKILN_SIGNING_KEY", settings.signing_key, "private")[0]
                if settings.signing_key
                else None
            )
        except RemoteError as error:
            self.why_not_signing = error
        # A signer must not build on what anyone may have written.
        public = [self._private.public_key()] if self._private else None
        if settings.trusted_keys is not None:
            public = _load("OPKILN_TRUSTED_KEYS", settings.trusted_keys, "public")
        self._trusted: dict[str, Ed25519PublicKey] | None = None
        if public:
            self._trusted = {key.public_bytes_raw().hex(): key for key in public}

    @property
    def are_required(self) -> bool:
        return self._trusted is not None

    @property
    def signer(self) -> str:
        """Returns the public key of this process's signatures, or "-" if it has none."""
        return self._private.public_key().public_bytes_raw().hex() if self._private else "-"

    def sign(self, message: bytes) -> str:
        return self._private.sign(message).hex() if self._private else "-"

    def trust(self, signer: str) -> bool:
        return self._trusted is None or signer in self._trusted

    def accept(self, signer: str, signature: str, message: bytes) -> bool:
        if self._trusted is None:
            return True
        from cryptography.exceptions import InvalidSignature

        try:
            self._trusted[signer].verify(bytes.fromhex(signature), message)
        except (KeyError, ValueError, InvalidSignature):
            return False
        return True


def _load(variable: str, value: str, kind: str) -> list[Any]:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
    except ImportError:
        raise RemoteError(
            f"{variable} needs cryptography. Run `pip install '.[remote]'` in opkiln's clone."
        ) from None
    try:
        keys = [
            serialization.load_pem_private_key(block, None)
            if kind == "private"
            else serialization.load_pem_public_key(block)
            for block in _blocks(value)
        ]
    except OSError as error:
        raise RemoteError(
            f"{variable} is neither a key in PEM form nor a file that can be read ({error.strerror}). Correct it."
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        keys = []
    if not keys or not all(isinstance(key, Ed25519PrivateKey | Ed25519PublicKey) for key in keys):
        making = (
            "openssl genpkey -algorithm ed25519"
            if kind == "private"
            else "openssl pkey -pubout -in PRIVATE_KEY"
        )
        raise RemoteError(
            f"{variable} needs a {kind} Ed25519 key in PEM form, with no passphrase. Make one: {making}"
        )
    return keys


def _blocks(value: str) -> Iterator[bytes]:
    if "-----BEGIN" in value:
        yield from (block.encode() for block in _PEM.findall(value))
        return
    for path in filter(None, map(str.strip, re.split("[:,]", value))):
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            yield from (block.encode() for block in _PEM.findall(file.read()) or [""])
