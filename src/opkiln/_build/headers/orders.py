"""Precompiled headers: what is asked for, the search for one that fits, and the making of one."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from opkiln._build import depfile, diagnostics
from opkiln._build.headers import tuning
from opkiln._build.headers.prefix import Prefix
from opkiln._build.runner import Runner
from opkiln._build.scan import WORD, without_comments
from opkiln._cache import digest
from opkiln._cache.anchors import Anchors, is_within
from opkiln._cache.locks import BuildLock
from opkiln._cache.observe import Observer, names_under
from opkiln._cache.pins import Pin
from opkiln._cache.publish import WORK_PIN, publish, work_folder
from opkiln._cache.store import Store
from opkiln._errors import BuildError
from opkiln._host import processes
from opkiln._host.python import module_command
from opkiln._threads import start_thread
from opkiln._toolchain.commands import SEARCH_VARIABLES, child_environment

ROOM_NEEDED = 2**30
"""None is made unasked in a smaller cache."""
_GCC_PLUGIN = os.path.join(os.path.dirname(__file__), "instantiate.cpp")
_HEADER = "prefix.h"
_BINARY = "prefix.h.gch"
_FACTS = "facts.json"
_NO_ANCHORS = Anchors({})


class Order(NamedTuple):
    """All that it takes to make one. It holds full paths, as a precompiled header itself does."""

    identity: str
    """Of the compiler, the framework and the environment."""
    words: list[str]
    family: str
    flags: list[str]
    """All that can affect code, without the project's include folders and macros."""
    search: list[str]
    fixed: list[str]
    doors: list[str]
    extras: list[str]
    macros: list[str]
    """-D and -U flags. Only those that the headers mention go in."""

    def key(self) -> str:
        return digest.of_value([self.identity, self.family, self.flags, sorted(self.doors)])

    def name(self) -> str:
        return digest.of_value(
            [self.key(), self.extras, [m for m in self.macros if "EXTENSION_NAME" not in m]]
        )

    def chosen_flags(self) -> list[str]:
        """Those that tell one order from another to a person."""
        return [
            flag for flag in self.flags if not flag.startswith(("/", "-isystem", "-ffile-", "-fno-", "-fPIC"))
        ]


class Facts(NamedTuple):
    """What is known of one before it is compiled."""

    extras: list[str]
    macros: list[str]
    headers: list[str]
    words: list[str]
    defined: list[str]

    def fit(self, order: Order, prefix: Prefix | None, own_folders: Sequence[str]) -> bool:
        """Whether it means the same as the text would, after `prefix` and with `own_folders` searched."""
        words = set(self.words)
        if prefix and (prefix.defined & words or prefix.tested.intersection(self.defined)):
            return False
        same_macros = _mentioned(order.macros, words) == self.macros
        return same_macros and not _shadowed(names_under(order.search, self.headers), own_folders)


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
    store: Store, order: Order, prefix: Prefix | None = None, own_folders: Sequence[str] = ()
) -> Precompiled | None:
    """The best that fits."""
    fitting = []
    for result in store.matches(order.key(), _NO_ANCHORS):
        folder = store.path(result["artifact"])
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, _FACTS), "rb") as file:
            facts = Facts(**json.load(file))
            if facts.fit(order, prefix, own_folders):
                fitting.append(Precompiled(folder, facts.extras, facts.headers))
    return min(fitting, key=lambda found: len(set(found.extras) ^ set(order.extras)), default=None)


def is_filled(store: Store, order: Order) -> bool:
    found = find(store, order)
    return found is not None and set(order.extras) <= set(found.extras)


def fill(
    store: Store, order: Order, runner: Runner, wait: bool, pays: Callable[[Facts], bool] = lambda facts: True
) -> bool:
    """Makes the header unless it exists, or another process is making it. True if this one made it."""
    while not is_filled(store, order):
        with BuildLock(store, order.name()) as lock:
            if lock.acquire():
                return _make(store, order, runner, pays)
            if not wait:
                break
            if lock.wait(lambda holder: None) is None:
                return _make(store, order, runner, pays)
    return False


def start_in_background(store: Store, names: Iterable[str]) -> None:
    """The worker outlives this process, since a script that is being edited may run for a second."""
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


def _make(store: Store, order: Order, runner: Runner, pays: Callable[[Facts], bool]) -> bool:
    with work_folder(store) as work, contextlib.ExitStack() as pins:
        for folder in order.search:
            if is_within(folder, store.top):
                try:
                    pins.enter_context(Pin(os.path.join(folder, WORK_PIN)))
                except FileNotFoundError:  # pruned since the order was given
                    return False
        header, binary, rule = (os.path.join(work, name) for name in (_HEADER, _BINARY, "prefix.d"))
        includes = [*order.doors, *order.extras]
        with open(header, "w", encoding="utf-8") as file:
            file.writelines(f"#include <{name}>\n" for name in includes)
        environment = child_environment(work, work) | tuning.ENVIRONMENT
        for variable in SEARCH_VARIABLES[:3]:  # `order.flags` has their folders
            environment.pop(variable, None)

        def run(*words: str) -> str:
            outcome = runner.run([*order.words, "-w", *words], work, environment)
            if outcome.status:
                raise diagnostics.build_error(
                    order.doors[0], "precompiling it", outcome, store, lambda _: False
                )
            return outcome.output

        observer = Observer(_NO_ANCHORS, [*order.fixed, store.top], [])
        listing = [*order.flags, *order.macros, "-E", "-dM", "-x", "c++"]
        before, after = (
            run(*listing, os.devnull),
            run(*listing, header, "-MD", "-MT", depfile.TARGET, "-MF", rule),
        )
        changed = {*before.splitlines()} ^ {*after.splitlines()}
        defined = {WORD.findall(line)[1] for line in changed if line.startswith("#define ")}
        headers = [path for path in depfile.read_depfile(rule, work) if path != header]
        words = _words_in(headers)
        facts = Facts(order.extras, _mentioned(order.macros, words), headers, sorted(words), sorted(defined))
        if not pays(facts):
            return False
        flags = [*order.flags, *facts.macros, "-o", binary, "-x", "c++-header"]
        if order.family == "clang":
            # clang's header must stay where it was, so it gets an empty one that always does.
            forced = [word for name in includes for word in ("-include", name)]
            run(*flags, "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp", *forced, os.devnull)
        else:
            _precompile_with_gcc(run, flags, header)
        observer.compiled(header, headers, order.search, work)
        with open(os.path.join(work, _FACTS), "w", encoding="utf-8") as file:
            json.dump(facts._asdict(), file)
        if not observer.unsettled:
            files = [header, binary, os.path.join(work, _FACTS)]
            publish(store, order.key(), observer.inputs, "headers", " ".join(order.doors), files)
    return True


def _precompile_with_gcc(run: Callable[..., str], flags: Sequence[str], header: str) -> None:
    """Left to itself, gcc leaves the templates that the headers use for each source to instantiate."""
    plugin, source = (os.path.join(os.path.dirname(header), name) for name in ("opkiln.so", "instantiated.h"))
    with open(source, "w", encoding="utf-8") as file:
        file.write(f'#include "{_HEADER}"\n#pragma opkiln instantiate\n')
    try:
        run("-shared", "-fPIC", "-nostdlib", _GCC_PLUGIN, "-o", plugin)
        run(*flags, *tuning.GCC_FLAGS, f"-fplugin={plugin}", source)
    except BuildError:  # a gcc without plugins, or a template that only a source can complete
        run(*flags, header)


def _words_in(paths: Iterable[str]) -> set[str]:
    words: set[str] = set()
    for path in paths:
        with open(path, encoding="utf-8", errors="replace") as file:
            words.update(WORD.findall(without_comments(file.read())))
    return words


def _mentioned(macros: Sequence[str], words: Collection[str]) -> list[str]:
    """The flags that define a macro among `words`, or one that such a macro's value names."""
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
