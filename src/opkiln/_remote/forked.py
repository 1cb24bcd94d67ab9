"""obstore's threads do not survive a fork, so a forked child has a new process make each of its calls."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, cast

from opkiln._host.python import module_command
from opkiln._remote.address import Address, RemoteError
from opkiln._remote.bucket import Bucket, TooLarge

_forks_after_import: list[bool] = []
os.register_at_fork(after_in_child=lambda: _forks_after_import.append("obstore" in sys.modules))


def open_bucket(address: Address, may_be_exposed: bool, writes: bool) -> Bucket:
    if any(_forks_after_import):
        return cast(Bucket, _Elsewhere((address, may_be_exposed, writes)))
    return Bucket(address, may_be_exposed, writes)


class _Elsewhere:
    def __init__(self, opening: tuple[Address, bool, bool]) -> None:
        self._opening = opening

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            argv, variables = module_command(__name__)
            request = pickle.dumps((self._opening, method, arguments))
            done = subprocess.run(argv, input=request, capture_output=True, env=os.environ | variables)
            if not done.stdout:
                raise RemoteError(
                    f"{self._opening[0].title} cannot be used after a fork. Load before forking."
                )
            if isinstance(answer := pickle.loads(done.stdout), Exception):
                raise answer
            return answer

        return call


def _serve() -> None:
    opening, method, arguments = pickle.load(sys.stdin.buffer)
    try:
        answer = getattr(Bucket(*opening), method)(*arguments)
    except (RemoteError, TooLarge, OSError) as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
