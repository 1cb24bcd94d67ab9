"""Precompiled headers: what is asked for, the search for one that fits, and the making of one."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from opkiln._build import depfile, diagnostics
from opkiln._build.headers.prefix import Prefix
from opkiln._build.runner import Runner
from opkiln._build.scan import WORD, without_comments
from opkiln._cache import digest
from opkiln._cache.anchors import Anchors
from opkiln._cache.locks import BuildLock
from opkiln._cache.observe import Observer, names_under
from opkiln._cache.publish import publish, work_folder
from opkiln._cache.store import Store
from opkiln._toolchain.commands import SEARCH_VARIABLES, child_environment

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
    """The best that means the same as the text would, after `prefix` and with `own_folders` searched."""
    fitting = []
    for result in store.matches(order.key(), _NO_ANCHORS):
        folder = store.path(result["artifact"])
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, _FACTS), "rb") as file:
            facts = json.load(file)
            words = set(facts["words"])
            if prefix and (prefix.defined & words or prefix.tested.intersection(facts["defined"])):
                continue
            same_macros = _mentioned(order.macros, words) == facts["macros"]
            if same_macros and not _shadowed(names_under(order.search, facts["headers"]), own_folders):
                fitting.append(Precompiled(folder, facts["extras"], facts["headers"]))
    return min(fitting, key=lambda found: len(set(found.extras) ^ set(order.extras)), default=None)


def is_filled(store: Store, order: Order) -> bool:
    found = find(store, order)
    return found is not None and set(order.extras) <= set(found.extras)


def fill(store: Store, order: Order, runner: Runner, wait: bool) -> bool:
    """Makes the header unless it exists, or another process is making it. True if this one made it."""
    while not is_filled(store, order):
        with BuildLock(store, order.name()) as lock:
            if lock.acquire():
                _make(store, order, runner)
                return True
            if not wait:
                break
            if lock.wait(lambda holder: None) is None:
                _make(store, order, runner)
                return True
    return False


def start_in_background(store: Store, names: Iterable[str]) -> None:
    """The worker outlives this process, since a script that is being edited may run for a second."""
    if not (names := sorted(names)) or not sys.executable:
        return
    package_parent = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
    search_path = os.pathsep.join(filter(None, [package_parent, os.environ.get("PYTHONPATH")]))
    with contextlib.suppress(OSError):
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", store.folder, *names],
            cwd="/",
            env=os.environ | {"PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=worker.wait, name="opkiln-headers", daemon=True).start()


def _make(store: Store, order: Order, runner: Runner) -> None:
    with work_folder(store) as work:
        header, binary, rule = (os.path.join(work, name) for name in (_HEADER, _BINARY, "prefix.d"))
        includes = [*order.doors, *order.extras]
        with open(header, "w", encoding="utf-8") as file:
            file.writelines(f"#include <{name}>\n" for name in includes)
        environment = child_environment(work, work)
        for variable in SEARCH_VARIABLES[:3]:  # `order.flags` has their folders
            environment.pop(variable, None)
        # clang's header must stay where it was, so it gets an empty one that always does.
        forced = [word for name in includes for word in ("-include", name)]
        source = [*forced, os.devnull] if order.family == "clang" else [header]

        def run(*words: str) -> str:
            outcome = runner.run([*order.words, *order.flags, "-w", *words], work, environment)
            if outcome.status:
                raise diagnostics.build_error(
                    order.doors[0], "precompiling it", outcome, store, lambda _: False
                )
            return outcome.output

        observer = Observer(_NO_ANCHORS, [*order.fixed, store.top], [])
        listing = [*order.macros, "-E", "-dM", "-x", "c++"]
        before, after = run(*listing, os.devnull), run(*listing, header, "-MD", "-MT", depfile.TARGET, "-MF", rule)
        changed = {*before.splitlines()} ^ {*after.splitlines()}
        defined = {WORD.findall(line)[1] for line in changed if line.startswith("#define ")}
        headers = [path for path in depfile.read_depfile(rule, work) if path != header]
        words = _words_in(headers)
        macros = _mentioned(order.macros, words)
        clang = (
            ["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
            if order.family == "clang"
            else []
        )
        run(*macros, *clang, "-x", "c++-header", *source, "-o", binary)
        observer.compiled(header, headers, order.search, work)
        facts = {"extras": order.extras, "macros": macros, "headers": headers, "words": sorted(words)}
        facts["defined"] = sorted(defined)
        with open(os.path.join(work, _FACTS), "w", encoding="utf-8") as file:
            json.dump(facts, file)
        if not observer.unsettled:
            files = [header, binary, os.path.join(work, _FACTS)]
            publish(store, order.key(), observer.inputs, "headers", " ".join(order.doors), files)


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
