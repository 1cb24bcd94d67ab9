"""`opkiln run`: an unchanged program, with torch's loader replaced in it and in its Python children."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln._base.errors import DeclarationError, absolute

if TYPE_CHECKING:
    from opkiln._cli.output import Commands

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def add_to(commands: Commands) -> None:
    summary = "run a Python program, and its child processes, with opkiln in place of torch's loader"
    usage = "opkiln run [--record FILE] [--sanitize] (SCRIPT | -m MODULE) [ARGS]"
    parser = commands.add_parser("run", help=summary, description=summary, usage=usage)
    parser.add_argument(
        "--record", metavar="FILE", help="note each extension that is used, for `opkiln build FILE`"
    )
    parser.add_argument(
        "--sanitize", action="store_true", help="build with AddressSanitizer and UBSan, and run under them"
    )
    parser.add_argument(
        "script", metavar="SCRIPT", help="a Python file, or a command on the PATH such as torchrun"
    )


def run(words: Sequence[str]) -> int:
    environment, words, recording = dict(os.environ), list(words), None
    while words[0].partition("=")[0] in ("--sanitize", "--record"):
        option, _, value = words.pop(0).partition("=")
        if option == "--record":
            recording = value or (words.pop(0) if words and not words[0].startswith("-") else "")
        if not words or recording == "":
            needs = "a file to write, and then " * (option == "--record")
            raise DeclarationError(f"`opkiln run {option}` needs {needs}a script, or -m and a module.")
        if option == "--sanitize":
            from opkiln._toolchain import sanitizers

            environment |= sanitizers.environment()
    argv = [sys.executable, *words]
    if not words[0].startswith("-") and not os.path.exists(words[0]):
        if not (program := shutil.which(words[0])):
            raise DeclarationError(f"{words[0]} is neither a file nor a command on the PATH.")
        argv = [program, *words[1:]]
    if recording:
        from opkiln._resolve.recording import note

        environment["OPKILN_RECORD"] = absolute(recording)
        note(environment["OPKILN_RECORD"])
    search_path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment["PYTHONPATH"] = search_path
    if sys.platform == "win32":  # where execve would return to the shell at once
        import subprocess

        return subprocess.call(argv, env=environment)
    # The program takes this process's place, so signals and the exit status need no forwarding.
    os.execve(argv[0], argv, environment)
