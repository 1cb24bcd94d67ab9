"""Precompiled headers: what is asked for, the search for one that fits, and the making of one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from opkiln._base.errors import BuildError
from opkiln._base.threads import start_thread
from opkiln._builder import depfile, diagnostics
from opkiln._builder.runner import Runner
from opkiln._builder.scan import WORD, without_comments
from opkiln._cache import digest
from opkiln._cache.locks import BuildLock
from opkiln._cache.observe import Observer, names_under
from opkiln._cache.path_map import PathMap, is_within
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, publish, work_folder
from opkiln._cache.store import Store
from opkiln._fast_headers import tuning
from opkiln._fast_headers.prefix import Prefix
from opkiln._platform import processes
from opkiln._platform.python import module_command
from opkiln._toolchain.commands import SEARCH_VARIABLES, child_environment

ROOM_NEEDED = 2**30
"""No precompiled header is made unasked in a smaller cache."""
_GCC_PLUGIN = os.path.join(os.path.dirname(__file__), "instantiate.cpp")
# The plugin calls functions inside gcc, which any release may change.
_PLUGIN_TESTED_WITH = range(11, 16)
_HEADER = "prefix.h"
_BINARY = "prefix.h.gch"
_CONTENTS = "facts.json"
_FULL_PATHS = PathMap({})


class PchSpec(NamedTuple):
    """All that it takes to make a precompiled header. It holds full paths, as that header itself does."""

    identity: str
    """Of the compiler, the framework and the environment."""
    argv: list[str]
    family: str
    flags: list[str]
    """All that can affect code, without the project's include folders and macros."""
    search: list[str]
    fixed: list[str]
    umbrella_headers: list[str]
    extras: list[str]
    macros: list[str]
    """-D and -U flags. Only those that the headers mention go in."""

    def key(self) -> str:
        return digest.of_value([self.identity, self.family, self.flags, sorted(self.umbrella_headers)])

    def name(self) -> str:
        return digest.of_value(
            [self.key(), self.extras, [m for m in self.macros if "EXTENSION_NAME" not in m]]
        )

    def chosen_flags(self) -> list[str]:
        """Returns the flags by which a person can tell one spec from another."""
        return [
            flag for flag in self.flags if not flag.startswith(("/", "-isystem", "-ffile-", "-fno-", "-fPIC"))
        ]


class PchContents(NamedTuple):
    """What is known of a precompiled header before it is compiled."""

    extras: list[str]
    macros: list[str]
    headers: list[str]
    words: list[str]
    defined: list[str]

    def fit(self, spec: PchSpec, prefix: Prefix | None, own_folders: Sequence[str]) -> bool:
        """Tells whether the header means what its text would, after `prefix` and with `own_folders` searched."""
        words = set(self.words)
        if prefix and (prefix.defined & words or prefix.tested.intersection(self.defined)):
            return False
        same_macros = _mentioned(spec.macros, words) == self.macros
        return same_macros and not _shadowed(names_under(spec.search, self.headers), own_folders)


class Precompiled(NamedTuple):
    folder: str
    extras: list[str]
    headers: list[str]

    @property
    def binary(self) -> str:
        return os.path.join(self.folder, _BINARY)

    def flags(self, family: str) -> list[str]:
        if family == "clang":
            return ["-include-pch", self.binary]
        return ["-include", os.path.join(self.folder, _HEADER), "-Winvalid-pch"]


def find(
    store: Store, spec: PchSpec, prefix: Prefix | None = None, own_folders: Sequence[str] = ()
) -> Precompiled | None:
    """Returns the best precompiled header that fits, or None."""
    fitting = []
    for result in store.matches(spec.key(), _FULL_PATHS):
        folder = store.path(result["artifact"])
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, _CONTENTS), "rb") as file:
            contents = PchContents(**json.load(file))
            if contents.fit(spec, prefix, own_folders):
                fitting.append(Precompiled(folder, contents.extras, contents.headers))
    return min(fitting, key=lambda found: len(set(found.extras) ^ set(spec.extras)), default=None)


def is_built(store: Store, spec: PchSpec) -> bool:
    found = find(store, spec)
    return found is not None and set(spec.extras) <= set(found.extras)


def build(
    store: Store,
    spec: PchSpec,
    runner: Runner,
    wait: bool,
    pays: Callable[[PchContents], bool] = lambda contents: True,
) -> bool:
    """Makes the header unless it exists, or another process is making it. Returns whether this call made it."""
    while not is_built(store, spec):
        with BuildLock(store, spec.name()) as lock:
            if lock.acquire():
                return _make(store, spec, runner, pays)
            if not wait:
                break
            if lock.wait(lambda holder: None) is None:
                return _make(store, spec, runner, pays)
    return False


def start_in_background(store: Store, names: Iterable[str]) -> None:
    """Starts a worker to make these headers. It outlives this process: a script being edited may run for a second."""
    if not (names := sorted(names)) or not sys.executable:
        return
    argv, variables = module_command(f"{__package__}.worker")
    with contextlib.suppress(OSError):
        worker = processes.start(
            [*argv, store.folder, *names],
            cwd="/",
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        start_thread(worker.wait, "opkiln-headers")


def _make(store: Store, spec: PchSpec, runner: Runner, pays: Callable[[PchContents], bool]) -> bool:
    with work_folder(store) as work, contextlib.ExitStack() as pins:
        for folder in spec.search:
            if is_within(folder, store.top):
                try:
                    pins.enter_context(Pin(os.path.join(folder, WORK_PIN)))
                except FileNotFoundError:  # pruned since the spec was written
                    return False
        header, binary, rule = (os.path.join(work, name) for name in (_HEADER, _BINARY, "prefix.d"))
        includes = [*spec.umbrella_headers, *spec.extras]
        with open(header, "w", encoding="utf-8") as file:
            file.writelines(f"#include <{name}>\n" for name in includes)
        environment = child_environment(work, work) | tuning.ENVIRONMENT
        for variable in SEARCH_VARIABLES[:3]:  # `spec.flags` has their folders
            environment.pop(variable, None)

        def run(*words: str) -> str:
            outcome = runner.run([*spec.argv, "-w", *words], work, environment)
            if outcome.status:
                raise diagnostics.build_error(
                    spec.umbrella_headers[0], "precompiling it", outcome, store, lambda _: False
                )
            return outcome.output

        observer = Observer(_FULL_PATHS, [*spec.fixed, store.top], [])
        listing = [*spec.flags, *spec.macros, "-E", "-dM", "-x", "c++"]
        before, after = (
            run(*listing, os.devnull),
            run(*listing, header, "-MD", "-MT", depfile.TARGET, "-MF", rule),
        )
        changed = {*before.splitlines()} ^ {*after.splitlines()}
        defined = {WORD.findall(line)[1] for line in changed if line.startswith("#define ")}
        headers = [path for path in depfile.read_depfile(rule, work) if path != header]
        words = _words_in(headers)
        contents = PchContents(
            spec.extras, _mentioned(spec.macros, words), headers, sorted(words), sorted(defined)
        )
        if not pays(contents):
            return False
        flags = [*spec.flags, *contents.macros, "-o", binary, "-x", "c++-header"]
        if spec.family == "clang":
            # clang's header must stay where it was, so it gets an empty one that always does.
            forced = [word for name in includes for word in ("-include", name)]
            run(*flags, "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp", *forced, os.devnull)
        else:
            _precompile_with_gcc(run, flags, header, int(re.findall(r"#define __GNUC__ (\d+)", before)[0]))
        observer.compiled(header, headers, spec.search, work)
        with open(os.path.join(work, _CONTENTS), "w", encoding="utf-8") as file:
            json.dump(contents._asdict(), file)
        if not observer.unsettled:
            files = [header, binary, os.path.join(work, _CONTENTS)]
            publish(store, spec.key(), observer.inputs, "headers", " ".join(spec.umbrella_headers), files)
    return True


def _precompile_with_gcc(run: Callable[..., str], flags: Sequence[str], header: str, major: int) -> None:
    """Precompiles with a plugin, if it can, that instantiates the templates which gcc would leave to each source."""
    plugin, source = (os.path.join(os.path.dirname(header), name) for name in ("opkiln.so", "instantiated.h"))
    with open(source, "w", encoding="utf-8") as file:
        file.write(f'#include "{_HEADER}"\n#pragma opkiln instantiate\n')
    if major in _PLUGIN_TESTED_WITH:
        with contextlib.suppress(
            BuildError
        ):  # a gcc without plugins, or a template that only a source can complete
            run("-shared", "-fPIC", "-nostdlib", _GCC_PLUGIN, "-o", plugin)
            run(*flags, *tuning.GCC_FLAGS, f"-fplugin={plugin}", source)
            return
    run(*flags, header)


def _words_in(paths: Iterable[str]) -> set[str]:
    words: set[str] = set()
    for path in paths:
        with open(path, encoding="utf-8", errors="replace") as file:
            words.update(WORD.findall(without_comments(file.read())))
    return words


def _mentioned(macros: Sequence[str], words: Collection[str]) -> list[str]:
    """Returns the flags that define a macro among `words`, or one that such a macro's value names."""
    chosen: set[str] = set()
    reachable: set[str] = set()
    for _ in macros:
        for flag in macros:
            name, *value = WORD.findall(flag[2:]) or [""]
            if name in words or name in reachable:
                chosen.add(flag)
                reachable.update(value)
    return [flag for flag in macros if flag in chosen]


def _shadowed(names: Collection[str], folders: Sequence[str]) -> bool:
    for folder in filter(os.path.isdir, folders):
        present = set(os.listdir(folder))
        if any(os.path.isfile(f"{folder}/{name}") for name in names if name.partition("/")[0] in present):
            return True
    return False
