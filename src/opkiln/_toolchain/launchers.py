"""What opkiln must know of the programs that pass a compile on: ccache, sccache, distcc and icecc."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Sequence

from opkiln._platform import processes

_ASKING_SECONDS = 10


def may_distribute(launcher: Sequence[str]) -> bool:
    """Returns whether a launcher may preprocess here and compile elsewhere, which rules out precompiled headers."""
    return bool(launcher) and os.path.basename(launcher[-1]) != "ccache"


def remote_slots(launcher: Sequence[str], for_cuda: bool) -> int:
    """Returns how many compiles the launcher's hosts take at once; 0 if it has none, or does not say."""
    name = os.path.basename(launcher[-1]) if launcher else ""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError):
        if name == "distcc" and not for_cuda:
            return int(_answer(launcher[-1], "-j"))
        if name == "sccache":
            return int(json.loads(_answer(launcher[-1], "--dist-status"))["SchedulerStatus"][1]["num_cpus"])
    return 0


def other_compiler_of(object_file: str, version: str) -> str | None:
    """Returns the compiler that an object names as its maker, unless that is of this version."""
    with open(object_file, "rb") as file:
        makers = re.findall(rb"(?:GCC: \(|clang version )[ -~]*", file.read())
    ours = re.search(r"\d+\.\d+\.\d+", version)
    if not ours or not makers or any(ours[0].encode() in maker for maker in makers):
        return None
    return str(makers[-1].decode())


def _answer(*argv: str) -> bytes:
    return processes.capture(argv, _ASKING_SECONDS).stdout
