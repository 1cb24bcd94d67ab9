"""After any sequence of edits, reverts, flag changes, copies, prunes and corruptions, the code is right."""

import ctypes
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import opkiln
from opkiln._cache import digest, pruning
from opkiln._cache.store import Store
from tests.support import write

DIGITS = st.integers(1, 3)  # few, so that edits are often reverts


class Projects(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.store = Store(str(self.folder / "cache"))
        os.environ["OPKILN_CACHE_DIR"] = self.store.folder
        self.root = self.folder / "0"
        self.digits = {self.root: {}}
        self.flag = 1
        for name in ("main.c", "other.c", "last/value.h"):
            self.edit(name, 1, keep_mtime=False)

    @rule(
        name=st.sampled_from(["main.c", "other.c", "last/value.h", "first/value.h"]),
        digit=DIGITS,
        keep_mtime=st.booleans(),
    )
    def edit(self, name, digit, keep_mtime):
        texts = {
            "main.c": "#include <value.h>\nint other(void);\nint answer(void) { return @000 + other() + VALUE + FLAG; }",
            "other.c": "int other(void) { return @00; }",
        }
        path = self.root / name
        before = path.stat() if keep_mtime and path.exists() else None
        write(path, texts.get(name, "#define VALUE @0\n").replace("@", str(digit)))
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.digits[self.root][name] = digit

    @rule()
    def remove_the_shadowing_header(self):
        (self.root / "first/value.h").unlink(missing_ok=True)
        self.digits[self.root].pop("first/value.h", None)

    @rule(digit=DIGITS)
    def change_a_flag(self, digit):
        self.flag = digit

    @rule()
    def copy(self):
        copy = shutil.copytree(self.root, self.folder / str(len(self.digits)))
        self.digits[copy], self.root = dict(self.digits[self.root]), copy

    @rule(number=st.integers(0, 9))
    def go_to_another_copy(self, number):
        self.root = list(self.digits)[number % len(self.digits)]

    @rule(limit=st.sampled_from([0, 30_000, 100_000]))
    def prune(self, limit):
        pruning.prune(self.store, limit)

    @rule(
        kind=st.sampled_from(["manifests/*", "objects/*/unit.o", "libraries/*/*.so"]), truncate=st.booleans()
    )
    def corrupt(self, kind, truncate):
        for path in Path(self.store.top).glob(kind):
            data = path.read_bytes()
            path.unlink()  # this process may have it mapped
            path.write_bytes(
                data[: len(data) // 2] if truncate else data.replace(b"1", b"2").replace(b"\xb8", b"\xb9")
            )

    @invariant()
    def the_code_is_what_the_sources_say(self):
        digits = self.digits[self.root]
        header = digits.get("first/value.h", digits["last/value.h"])
        expected = int(f"{digits['main.c']}{digits['other.c']}{header}{self.flag}")
        extension = opkiln.Extension(
            "model",
            ["*.c"],
            framework="ctypes",
            root=self.root,
            include_dirs=["first", "last"],
            defines={"FLAG": self.flag},
        )
        assert extension.load().answer() == expected
        # The process may have had this library already, so the file that a new one would get is run too.
        fresh = shutil.copy(extension.build(), self.folder / f"{os.urandom(6).hex()}.so")
        assert ctypes.CDLL(fresh).answer() == expected


def test_the_loaded_code_is_what_the_sources_say(project, monkeypatch):
    monkeypatch.setattr(digest, "SETTLING_NS", 20_000_000)  # so that fingerprints come into play
    quick = settings(
        max_examples=10,
        stateful_step_count=25,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )

    run_state_machine_as_test(seed(20261225)(lambda: Projects(project.folder)), settings=quick)
