"""The cache under many processes, many entries and many sources. Each peer is opkiln's own small case."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import environment, heading, measure, show

PROCESSES = 32
ENTRIES = 10_000
LOAD = "import opkiln; opkiln.load('bench', ['*.c*'], framework='ctypes')"
TIMED_LOAD = f"import time; start = time.perf_counter(); {LOAD}; print(time.perf_counter() - start)"
FEW_SECONDS = (
    '#include <regex>\nextern "C" int f(const char *s) { return std::regex_match(s, std::regex("a*")); }\n'
)
FILL = f"""
    import os
    from opkiln._cache import digest, publish
    from opkiln._cache.store import Store
    store = Store(os.environ["OPKILN_CACHE_DIR"])
    model = next(store.results(os.listdir(store.path("manifests"))[0]))
    os.fsync = lambda descriptor: None
    for number in range({ENTRIES}):
        with open("filler.so", "w") as file:
            file.write(str(number))
        publish.publish(store, digest.of_value(number), model["inputs"], "libraries", "filler", ["filler.so"])
    print(len(os.listdir(store.path("libraries"))))
"""


def together(count, folder, **extra):
    start = time.perf_counter()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", LOAD],
            cwd=folder,
            env=environment(folder, **extra),
            stderr=subprocess.DEVNULL,
        )
        for _ in range(count)
    ]
    assert not any([process.wait() for process in processes])  # noqa: C419
    return time.perf_counter() - start


def many_processes(folder):
    (folder / "a.cpp").write_text(FEW_SECONDS)
    counter = folder / "count"
    counter.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) echo >> {folder}/compiles;; esac\nexec g++ "$@"\n')
    counter.chmod(0o755)
    alone = together(1, folder, OPKILN_CACHE_DIR=f"{folder}/alone")
    cold = together(PROCESSES, folder, CXX=str(counter))
    start_up = together(PROCESSES, folder, CXX=str(counter))
    compiles = len((folder / "compiles").read_text())
    show(f"{PROCESSES} cold processes, {compiles} compile(s)", "s", alone + start_up, cold, 1 / 1.5)


def many_entries(folder):
    small, large = folder / "small", folder / "large"
    for place in (small, large):
        place.mkdir()
        (place / "a.c").write_text("#include <stdio.h>\nint f(void) { return 1; }\n")
        measure(TIMED_LOAD, place)
    assert measure(FILL, large) > ENTRIES
    runs = [[measure(TIMED_LOAD, place) * 1e3 for place in (small, large)] for _ in range(21)]
    show(
        f"warm load with {ENTRIES:,} entries", "ms", *map(statistics.median, zip(*runs, strict=True)), 1 / 1.2
    )


def many_sources(folder):
    cold, warm = [], []
    for count in (20, 200):
        place = folder / str(count)
        place.mkdir()
        for number in range(count):
            (place / f"f{number}.c").write_text(
                f"#include <stdio.h>\nint f{number}(void) {{ return {number}; }}\n"
            )
        cold.append(measure(TIMED_LOAD, place) / count * 1e3)
        time.sleep(2)  # younger files are hashed at every load
        warm.append(statistics.median(measure(TIMED_LOAD, place) for _ in range(9)) / count * 1e3)
    show("build, per source: 20 against 200", "ms", *cold, 1)
    show("warm load, per source: 20 against 200", "ms", *warm, 1)


if __name__ == "__main__":
    heading("the cache at scale", "small")
    for benchmark in (many_processes, many_entries, many_sources):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
