"""Slices the C++ sources that CMake compiles. `launcher.py` starts this for each, in a process of its own."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opkiln._builder.context import BuildContext
from opkiln._builder.runner import Runner
from opkiln._builder.scan import Scanner, may_be_large
from opkiln._cache import digest
from opkiln._cache.path_map import is_within_any
from opkiln._cache.store import Store
from opkiln._fast_headers import slicing
from opkiln._fast_headers.cxx import Command, CxxCompile
from opkiln._fast_headers.slicing import Slicer
from opkiln._fast_headers.steps import Pool, StepFailed, Steps
from opkiln._toolchain import flags

SETTINGS = "_OPKILN_SLICING"


def launcher_for(context: BuildContext, slicer: Slicer) -> tuple[list[str], dict[str, str]]:
    """Returns the launcher, which is the same in each build lest ninja compile again, and its environment."""
    compiler = context.compilers["c++"]
    settings = {
        "cache": context.store.folder,
        "work": context.folder(),
        "name": context.target.request.name,
        "family": compiler.family,
        "launcher": compiler.launcher,
        "slicer": slicer.arguments,
        "fixed": context.fixed,
    }
    return [sys.executable, "-P", str(Path(__file__).with_name("launcher.py"))], {
        SETTINGS: json.dumps(settings)
    }


def compile_for_cmake(settings: Mapping[str, Any], argv: Sequence[str]) -> int:
    """Does what the compile command `argv` would, and returns its exit status."""
    cwd, plain = os.getcwd(), [*settings["launcher"], *argv]
    # CMake ends each compile command so. Its own precompiled headers are left alone.
    is_usual = argv[-9:-8] == ["-MD"] and argv[-8::2] == ["-MT", "-MF", "-o", "-c"]
    words = flags.with_responses(argv[:-9], cwd)
    if not is_usual or any("cmake_pch" in word for word in words) or not slicing.suits(words):
        os.execvp(plain[0], plain)
    target, rule, output, source = argv[-7::2]
    folders = [os.path.join(cwd, folder) for folder in flags.values_of(words, flags.INCLUDE_OPTIONS)]
    scanner = Scanner([folder for folder in folders if not is_within_any(folder, settings["fixed"])])
    store, note = Store(settings["cache"]), digest.of_value(["slice", argv, slicing.version()])
    if store.read_note(note) or not may_be_large(scanner, scanner.closure([source])):
        os.execvp(plain[0], plain)

    cxx, identity, libraries, _ = settings["slicer"]
    command = Command(
        source, argv[:-9], settings["family"], source, note, launcher=settings["launcher"], options=()
    )
    with Runner(verbose=False) as runner:
        steps = Steps(Pool(store, runner, settings["work"], cwd, os.environ, settings["name"]), identity)
        compile = CxxCompile(steps, Slicer(cxx, identity, libraries, folders), command)
        try:
            if made := compile.run():
                shutil.move(made.files[0], output)
                listed = Path(f"{compile.text}.d").read_bytes().partition(b":")[2]
                Path(rule).write_bytes(os.fsencode(target.replace(" ", "\\ ")) + b":" + listed)
                sys.stderr.write(steps.messages())
                return 0
        except StepFailed as failure:
            exact = [source] if compile.has_typed_tail else []
            if not compile.slice or slicing.is_sources_own(failure.outcome, [compile.slice], exact):
                sys.stderr.write(failure.outcome.output)
                return 1
        finally:
            steps.remove_folders()
        outcome = runner.run(plain, cwd, os.environ)
    if compile.slice and not outcome.status:
        store.write_note(note, "unsliced")
    sys.stderr.write(outcome.output)
    return outcome.status
