"""The slicer alone, on programs that print which declarations they have reached."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from opkiln._fast_headers.slicing import SOURCES, TRAP
from tests.fast_headers.programs import write_program
from tests.support import clang, write

REFUSED = 3
FLAGS = ["-std=c++20", "-w"]
FUZZED_PROGRAMS = int(os.environ.get("FUZZED_PROGRAMS", "30"))
_SECTIONS = re.split(r"(?m)^// ={3} (.*)\n", Path(__file__).with_name("hazards.txt").read_text())
HAZARDS = dict(zip(_SECTIONS[1::2], _SECTIONS[2::2], strict=True))


@pytest.fixture(scope="module")
def slicer(tmp_path_factory):
    path = tmp_path_factory.mktemp("slicer") / "slicer"
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["g++", "-std=c++17", *checks, SOURCES / "main.cpp", "-o", path], check=True)
    return path


def run(*argv):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # it frees nothing
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", env=environment, timeout=30)


def slice_of(slicer, compiler, folder, *options):
    assert not run(compiler, *FLAGS, "-E", folder / "main.cpp", "-o", folder / "whole.ii").returncode
    libraries = ["--library", f"{folder}/library/", "--library", "/usr/"]
    done = run(slicer, folder / "whole.ii", folder, *libraries, *options)
    assert not done.returncode, done.stderr
    return write(folder / "sliced.ii", (folder / "head.ii").read_text() + (folder / "rest.ii").read_text())


def printed_by(compiler, text):
    """Returns what a program prints, or the compiler's outcome if it cannot be built."""
    built = run(compiler, *FLAGS, text, "-o", text.with_suffix(""))
    return built if built.returncode else run(text.with_suffix("")).stdout


@pytest.mark.parametrize("family", ["gcc", "clang"])
@pytest.mark.parametrize("name", HAZARDS)
def test_a_slice_means_what_the_whole_text_does(slicer, tmp_path, name, family):
    library, _, statements = HAZARDS[name].partition("// --- prints ")
    expected, _, statements = statements.partition("\n")
    start = 'extern "C" int printf(const char *, ...);\ninline int say(int n) { return printf("%d ", n); }\n'
    write(tmp_path / "library/all.h", f"{start}inline int unused() {{ return 0; }}\n{library}")
    write(tmp_path / "main.cpp", f'#include "library/all.h"\n{statements}')
    compiler = "g++" if family == "gcc" else clang()

    sliced = slice_of(slicer, compiler, tmp_path)

    assert printed_by(compiler, sliced) == f"{expected} "
    assert "unused()" not in sliced.read_text()


def test_a_generated_program_prints_the_same_from_its_slice_or_fails_to_build(slicer, tmp_path):
    (tmp_path / "library").mkdir()
    agreed, kept = 0, []
    for seed in range(FUZZED_PROGRAMS):
        if write_program(seed, ["g++", *FLAGS], tmp_path / "library/all.h", tmp_path / "main.cpp"):
            sliced, whole = slice_of(slicer, "g++", tmp_path), tmp_path / "whole.ii"
            if isinstance(printed := printed_by("g++", sliced), str):
                assert printed == printed_by("g++", whole), seed
                agreed += 1
                kept.append(sliced.read_text().count("step(") / whole.read_text().count("step("))

    assert agreed > 0.7 * FUZZED_PROGRAMS and sum(kept) / agreed < 0.8


def test_a_function_that_a_pragma_has_pinned_is_repeated_in_the_support_object(slicer, tmp_path):
    library = """
        #pragma unheard_of
        static inline int variant() { return 7; }
        namespace lib __attribute__((visibility("hidden"))) {
        __attribute__((noinline)) inline int large() { return variant(); }
        }
    """
    write(tmp_path / "library/all.h", library)
    write(tmp_path / "main.cpp", '#include "library/all.h"\nint main() { return lib::large() + variant(); }')

    sliced = slice_of(slicer, "g++", tmp_path, "--support")

    assert not run("g++", *FLAGS, sliced, tmp_path / "opkiln_support.ii", "-o", tmp_path / "both").returncode
    assert run(tmp_path / "both").returncode == 14


def test_a_wrong_guess_is_an_error_of_the_linker(slicer, tmp_path):
    library = """
        namespace other { struct Item {}; inline int weigh(Item) { return 2; } }
        namespace lib { inline int weigh(int) { return 1; } template <class T> int total(T x) { return weigh(x); } }
    """
    write(tmp_path / "library/all.h", library)
    write(tmp_path / "main.cpp", '#include "library/all.h"\nint main() { return lib::total(other::Item()); }')

    assert TRAP in printed_by("g++", slice_of(slicer, "g++", tmp_path)).stderr


def test_damaged_text_is_sliced_or_refused_but_never_crashes_it(slicer, tmp_path):
    (tmp_path / "library").mkdir()
    write_program(0, ["g++", *FLAGS], tmp_path / "library/all.h", tmp_path / "main.cpp")
    slice_of(slicer, "g++", tmp_path)
    pieces, chance = re.findall(r"\w+|\s+|.", (tmp_path / "whole.ii").read_text()), random.Random(0)
    for _ in range(100):
        damaged = [chance.choice(pieces) if chance.random() < 0.01 else piece for piece in pieces[8:]]
        (tmp_path / "damaged.ii").write_text(
            "".join(pieces[:8] + damaged[: chance.randrange(len(pieces) * 2)])
        )

        done = run(slicer, tmp_path / "damaged.ii", tmp_path, "--library", f"{tmp_path}/library/")

        assert done.returncode in (0, REFUSED) and done.stderr.count("\n") <= 1, done.stderr


def test_deep_nesting_is_refused(slicer, tmp_path):
    text = write(tmp_path / "deep.ii", '# 1 "deep.cpp"\n' + "namespace a {" * 300 + "}" * 300)

    done = run(slicer, text, tmp_path)

    assert done.returncode == REFUSED and "nested more than 256 deep" in done.stderr
