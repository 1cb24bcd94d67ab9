"""Inputs that the tools do not list by themselves. Each case gives 1, makes its change, and must then give 2."""

import json
import subprocess

import pytest

import opkiln
from tests.support import ANSWER

ANGLED = ANSWER.replace('"value.h"', "<value.h>")
BARE = "int answer(void) { return VALUE; }"
ONE, TWO = "#define VALUE 1\n", "#define VALUE 2\n"
CALLS = "int part(void);\nint answer(void) { return part(); }"


def archive(project, name, value, options="rcs"):
    project.write("part.c", f"int part(void) {{ return {value}; }}")
    (project.root / name).parent.mkdir(exist_ok=True)
    subprocess.run(["gcc", "-fPIC", "-c", "part.c"], cwd=project.root, check=True)
    subprocess.run(["ar", options, name, "part.o"], cwd=project.root, check=True)


def answers(project, change, source="answer.c", **fields):
    extension = project.extension("answer", [source], **fields)
    first = extension.load().answer()
    assert project.extension("answer", [source], **fields).status().origin == "cache"
    change()
    return first, extension.load().answer()


@pytest.mark.parametrize("family", ["gcc", "clang"])
@pytest.mark.parametrize("place", ["CC", "response file", "-Wp", "wrapper"])
def test_a_system_header_is_tracked_in_spite_of_mmd(project, monkeypatch, family, place):
    project.use(family)
    project.write("answer.c", ANGLED)
    project.write("third/value.h", ONE)
    project.write("flags.rsp", "-MMD -MP -MF other.d")
    flags = {"response file": ["@flags.rsp"], "-Wp": ["-Wp,-MMD,other.d,-DKEPT"]}.get(place, [])
    if place == "CC":
        monkeypatch.setenv("CC", f"{project.environment['CC']} -MMD")
    if place == "wrapper":
        monkeypatch.setenv("CC", project.wrapper("outer", f"{project.environment['CC']} -MMD"))

    got = answers(project, lambda: project.write("third/value.h", TWO), cflags=[*flags, "-isystem", "third"])

    assert got == (1, 2) and not list(project.root.glob("*.d"))


@pytest.mark.parametrize("flags", [["-Xcompiler", "-MMD", "-DKEPT"], ["--options-file", "options"]])
def test_nvcc_too_tracks_a_system_header_in_spite_of_mmd(project, flags):
    project.write("answer.cu", ANGLED.replace("int answer", 'extern "C" int answer'))
    project.write("third/value.h", ONE)
    project.write("options", "-MMD")
    fields = {"cudaflags": [*flags, "-isystem", "third"], "cuda_archs": "8.0"}

    assert answers(project, lambda: project.write("third/value.h", TWO), "answer.cu", **fields) == (1, 2)


@pytest.mark.parametrize(
    "flags",
    [
        ["-include", "value.h"],
        ["--include=value.h"],
        ["-imacros", "value.h"],
        ["@flags.rsp"],
        ["-Wp,-include,value.h"],
    ],
)
def test_a_forced_include_is_shadowed_from_the_working_directory(project, flags):
    project.write("src/answer.c", BARE)
    project.write("include/value.h", ONE)
    project.write("flags.rsp", "-include value.h")

    got = answers(
        project, lambda: project.write("value.h", TWO), "src/answer.c", include_dirs=["include"], cflags=flags
    )

    assert got == (1, 2)


@pytest.mark.parametrize("family", ["gcc", "clang"])
@pytest.mark.parametrize("spelling", [".//last//", "last/.", "./first/../last", "link/", "first/..//last/./"])
def test_a_header_is_shadowed_however_its_folder_is_spelled(project, family, spelling):
    project.use(family)
    project.write("answer.c", ANGLED)
    project.write("last/value.h", ONE)
    (project.root / "first").mkdir()
    (project.root / "link").symlink_to("last")

    got = answers(project, lambda: project.write("first/value.h", TWO), include_dirs=["first", spelling])

    assert got == (1, 2)


def test_a_link_that_was_a_duplicate_folder_is_pointed_elsewhere(project):
    project.write("answer.c", ANGLED)
    for name, text in (("base/other.h", ""), ("last/value.h", ONE), ("next/value.h", TWO)):
        project.write(name, text)
    (link := project.root / "current").symlink_to("base")

    got = answers(
        project, lambda: (link.unlink(), link.symlink_to("next")), include_dirs=["base", "current", "last"]
    )

    assert got == (1, 2)


@pytest.mark.parametrize(
    ("condition", "flags"),
    [
        ('#if __has_include /* here */ ("value.h")', []),
        ('#if __has_include \\\n  ( /* or here */ "value.h")', []),
        ('#if __has_inc\\\nlude("value.h")', []),
        ('#define HAS __has_include\n#define NAME "value.h"\n#if HAS(NAME)', []),
        ('#if HAS("value.h")', ["-DHAS=__has_include"]),
        ("#if FOUND", ['-DFOUND=__has_include("value.h")']),
        ("#if __has_include(NAME)", ["@flags.rsp"]),
    ],
)
def test_a_file_that_was_asked_for_appears(project, condition, flags):
    project.write("answer.c", f"{condition}\n{TWO}#else\n{ONE}#endif\n{BARE}")
    project.write("flags.rsp", """'-DNAME="value.h"'""")

    assert answers(project, lambda: project.write("value.h", ""), cflags=flags) == (1, 2)


@pytest.mark.parametrize(
    "flags",
    [
        ["@link.rsp"],
        ["-Wl,@link.rsp"],
        ["-Xlinker", "-L", "-Xlinker", "first", "-Wl,--library-path=last,--library=part"],
        ["search.ld", "-lpart"],
        ["-fuse-ld=gold", "@link.rsp"],
    ],
)
def test_a_library_is_shadowed_however_its_folder_is_given(project, flags):
    project.write("answer.c", CALLS)
    project.write("link.rsp", "-Lfirst -Llast -lpart")
    project.write("search.ld", "SEARCH_DIR(first) SEARCH_DIR(last)")
    (project.root / "first").mkdir()
    archive(project, "last/libpart.a", 1)

    assert answers(project, lambda: archive(project, "first/libpart.a", 2), ldflags=flags) == (1, 2)


def test_a_script_that_a_linker_script_includes_is_tracked(project):
    project.write("answer.c", CALLS)
    project.write("outer.ld", "INCLUDE inner.ld")
    project.write("inner.ld", "INPUT(one.a)")
    archive(project, "one.a", 1), archive(project, "two.a", 2)

    assert answers(project, lambda: project.write("inner.ld", "INPUT(two.a)"), ldflags=["outer.ld"]) == (1, 2)


def test_a_member_of_a_thin_archive_is_tracked(project):
    project.write("answer.c", CALLS)
    archive(project, "thin.a", 1, "rcsT")

    assert answers(project, lambda: archive(project, "unused.a", 2), ldflags=["thin.a"]) == (1, 2)


def test_what_the_assembler_includes_in_turn_is_tracked(project):
    project.write(
        "answer.c",
        r"""asm(".include \"outer.s\""); extern const char digit __attribute__((visibility("hidden"))); int answer(void) { return digit - 48; }""",
    )
    project.write("outer.s", '.pushsection .rodata\ndigit: .incbin "digit.txt"\n.popsection\n')
    project.write("digit.txt", "1")

    assert answers(project, lambda: project.write("digit.txt", "2")) == (1, 2)


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_precompiled_header_of_the_users_own_appears_and_changes(project, is_forced):
    def precompile(text):
        project.write("other.h", text)
        subprocess.run(["gcc", "-O3", "-fPIC", "other.h", "-o", "value.h.gch"], cwd=project.root, check=True)

    project.use("gcc")
    project.write("answer.c", BARE if is_forced else ANSWER)
    project.write("value.h", ONE)
    flags = ["-include", "value.h"] if is_forced else []

    assert answers(project, lambda: precompile(TWO), cflags=flags) == (1, 2)
    assert answers(project, lambda: precompile("#define VALUE 3\n"), cflags=flags) == (2, 3)


def test_a_cache_inside_the_project_is_no_part_of_it(project, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(project.root))
    project.write("v1/answer.cpp", ANSWER.replace("int answer", 'extern "C" int answer'))
    project.write("v1/value.h", ONE)
    opkiln.load_inline("other", 'extern "C" int answer() { return 9; }', framework="ctypes")

    assert answers(project, lambda: project.write("v1/value.h", TWO), "**/*.cpp") == (1, 2)


def test_headers_that_reach_each_other_through_dots_are_noted_once_each_and_can_be_shadowed(project):
    count = 30
    for number in range(count):
        onward = f'"../{"ab"[(number + 1) % 2]}/{number + 1}.h"' if number + 1 < count else '"last.h"'
        project.write(f"include/{'ab'[number % 2]}/{number}.h", f"#include {onward}")
    project.write("include/last.h", "#define VALUE 1")
    project.write("main.c", '#include "a/0.h"\nint answer(void) { return VALUE; }')
    extension = project.extension("dots", ["main.c"], include_dirs=["include"])
    assert extension.load().answer() == 1
    noted = [
        json.loads(path.read_text().partition(" ")[2])["inputs"] for path in project.cached("manifests/*")
    ]

    project.write("include/b/last.h", "#define VALUE 2")

    assert extension.load().answer() == 2
    assert max(len(inputs["project"]["files"]) for inputs in noted) < 3 * count
