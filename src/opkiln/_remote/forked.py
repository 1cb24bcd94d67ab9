"""obstore's threads do not survive a fork, so a process that may have inherited it has a new one make each call."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, cast

from opkiln._platform import processes
from opkiln._platform.python import module_command
from opkiln._remote.address import Address, RemoteError
from opkiln._remote.bucket import Bucket, TooLarge

# The last process that was seen without obstore. No hook could tell of a fork that came before this import.
_seen_without = None if "obstore" in sys.modules else os.getpid()


def open_bucket(address: Address, may_be_exposed: bool, writes: bool) -> Bucket:
    global _seen_without  # noqa: PLW0603
    if "obstore" not in sys.modules:
        _seen_without = os.getpid()
    if _seen_without == os.getpid():
        return Bucket(address, may_be_exposed, writes)
    return cast(Bucket, _Elsewhere((address, may_be_exposed, writes)))


class _Elsewhere:
    def __init__(self, opening: tuple[Address, bool, bool]) -> None:
        self._opening = opening

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            try:
                answer = _ask((self._opening, method, arguments))
            except (OSError, subprocess.CalledProcessError) as error:
                raise RemoteError(
                    f"{self._opening[0].title} needs a process of its own here, and that failed ({error}). "
                    "Check the limit on processes (ulimit -u), or load before forking or importing obstore."
                ) from None
            if isinstance(answer, Exception):
                raise answer
            return answer

        return call


def _ask(request: object) -> Any:
    argv, variables = module_command(__name__)
    # A pipe would not end while another thread's forked child held it open.
    with tempfile.TemporaryFile() as file:
        pickle.dump(request, file)
        file.seek(0)
        quiet = subprocess.DEVNULL
        with processes.start(
            argv, stdin=file, stdout=quiet, stderr=quiet, env=os.environ | variables
        ) as process:
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, argv)
        file.seek(0)
        return pickle.load(file)


def _serve() -> None:
    """Replaces the request in the file that is its standard input with the answer."""
    with open(0, "r+b") as file:
        opening, method, arguments = pickle.load(file)
        try:
            answer = getattr(Bucket(*opening), method)(*arguments)
        except (RemoteError, TooLarge, OSError) as error:
            answer = error
        file.seek(0)
        pickle.dump(answer, file)
    os._exit(0)  # a call that missed its deadline may still be running


if __name__ == "__main__":
    _serve()
