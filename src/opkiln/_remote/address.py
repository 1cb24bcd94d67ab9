"""What OPKILN_REMOTE names. A URL may hold credentials, so only `shown` is ever written."""

from __future__ import annotations

import base64
import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from opkiln._base.errors import UnavailableError

_BUCKETS = ("s3", "gs", "az")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class RemoteError(UnavailableError):
    """Its text has no credentials."""


class NoAnswer(RemoteError):
    """Trying again would cost the same wait."""


class Refused(RemoteError):
    """One object may not be read. S3 says so of a missing one too, unless the reader may list the bucket."""


class Address(NamedTuple):
    kind: str
    """"bucket", "folder" or "site"."""
    location: str
    shown: str
    authorization: str | None = None
    is_exposed: bool = False
    """Whether others on the way, or on this machine, could change what is read."""

    @property
    def title(self) -> str:
        return f"the remote cache {self.shown}"


def parse_address(text: str) -> Address:
    try:
        parts = urlsplit(text)
    except ValueError:
        raise RemoteError("OPKILN_REMOTE is not a valid URL. Correct it.") from None
    is_mistyped = re.match(r"(s3|gs|az|https?|file)//", text) or re.search(r":[^/]*@", text)
    if parts.scheme in ("file", "") and parts.netloc in ("", "localhost") and not is_mistyped:
        folder = os.path.abspath(unquote(parts.path) if parts.scheme else os.path.expanduser(text))
        return Address("folder", folder, folder)
    host = parts.netloc.rpartition("@")[2]
    # A password with a raw "/" in it ends the host early.
    if (
        parts.scheme not in (*_BUCKETS, "https", "http")
        or not host
        or "@" in parts.path + parts.query + parts.fragment
    ):
        raise RemoteError(
            "OPKILN_REMOTE must be a folder, or a URL that starts with s3://, gs://, az:// or https://. "
            "Correct it; in a password, percent-encode any of / ? # @."
        )
    shown = f"{parts.scheme}://{host}{parts.path}"
    if parts.scheme in _BUCKETS:
        if parts.username or parts.query:
            raise RemoteError(f"OPKILN_REMOTE cannot hold credentials or options. Make it {shown}.")
        return Address("bucket", shown, shown)
    user = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
    return Address(
        "site",
        parts._replace(netloc=host, path=parts.path.rstrip("/")).geturl(),
        shown,
        user and f"Basic {base64.b64encode(user.encode()).decode()}",
        is_exposed=parts.scheme == "http" and parts.hostname not in _LOOPBACK,
    )
