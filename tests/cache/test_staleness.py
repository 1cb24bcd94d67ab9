"""What runs is what the sources say, and nothing is compiled twice."""

import os
import shutil
import subprocess
import time

import pytest

import opkiln
from opkiln._cache import digest
from tests.support import ANSWER, LOAD_ANSWER, clang, program, write


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    """Files younger than two seconds are always hashed, so each case also runs with fingerprints trusted."""
    if request.param == "settled":
        monkeypatch.setattr(digest, "SETTLING_NS", 10_000_000)

    def settle(extension):
        time.sleep(0.03)
        extension.load()

    return settle


def test_a_header_edit_is_seen_here_and_in_a_new_process(project, age):
    extension = project.answer(1)
    assert extension.load().answer() == 1
    age(extension)

    project.write("value.h", "#define VALUE 2\n")
    assert extension.load().answer() == extension.ops.answer() == 2

    project.write("value.h", "#define VALUE 3\n")
    assert project.run(LOAD_ANSWER) == "3"


@pytest.mark.parametrize("name", ["value.h", "answer.c"])
def test_an_edit_that_keeps_size_and_mtime_is_seen(project, age, name):
    extension = project.answer(1)
    project.write("answer.c", ANSWER.replace("VALUE", "VALUE * 1"))
    extension.load()
    age(extension)
    path = project.root / name
    before = path.stat()

    with open(path, "r+") as file:
        text = file.read().replace("1", "7")
        file.seek(0)
        file.write(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert extension.load().answer() == 7


def test_touch_alone_compiles_nothing(project, age):
    extension = project.answer()
    extension.load()
    age(extension)
    project.compiled()

    for path in project.root.iterdir():
        path.touch()
    project.write("notes.txt", "unrelated")

    assert extension.load().answer() == 1
    assert project.compiled() == []


def test_a_copied_or_moved_project_compiles_nothing_and_then_goes_its_own_way(project):
    def load(top):
        return opkiln.load(
            "tree", [top / "src/a.c"], framework="ctypes", root=top / "python", include_dirs=[top / "include"]
        )

    project.write("src/a.c", ANSWER)
    project.write("include/value.h", "#define VALUE 1\n")
    project.write("python/__init__.py", "")
    load(project.root)
    project.compiled()
    copy = shutil.copytree(project.root, project.folder / "far/away/copy")
    moved = project.root.rename(project.folder / "moved")

    assert load(copy).answer() == load(moved).answer() == 1
    assert project.compiled() == []
    write(copy / "include/value.h", "#define VALUE 2\n")
    assert (load(copy).answer(), load(moved).answer()) == (2, 1)


@pytest.mark.parametrize("way", ["include", "define", "CPATH"])
def test_a_copy_that_still_reads_the_originals_header_follows_the_original(project, monkeypatch, way):
    header = project.write("include/value.h", "#define VALUE 1\n")
    named = {"include": f'"{header}"', "define": "HEADER", "CPATH": "<value.h>"}[way]
    project.write("a.c", ANSWER.replace('"value.h"', named))
    fields = {"defines": {"HEADER": f'"{header}"'}} if way == "define" else {}
    if way == "CPATH":
        monkeypatch.setenv("CPATH", str(header.parent))
    project.extension("a", ["a.c"], **fields).load()
    copy = shutil.copytree(project.root, project.folder / "copy")

    header.write_text("#define VALUE 2\n")

    assert project.extension("a", ["a.c"], root=copy, **fields).load().answer() == 2


def test_going_back_to_an_earlier_source_or_header_compiles_nothing(project):
    extension = project.answer(1)
    extension.load()
    project.write("answer.c", "int answer(void) { return 2; }")
    assert extension.load().answer() == 2
    assert project.answer(3).load().answer() == 3
    project.compiled()

    project.answer(1)

    assert extension.load().answer() == 1
    assert project.run(LOAD_ANSWER) == "1"
    assert project.compiled() == []


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("include", "new_file"),
    [
        ("<value.h>", "first/value.h"),
        ("<value.h>", "absent/value.h"),
        ('"value.h"', "src/value.h"),
        ("<sub/value.h>", "first/sub/value.h"),
        ("<value.h>", "system/value.h"),
    ],
)
def test_a_new_header_that_shadows_an_old_one_is_seen(project, age, monkeypatch, compiler, include, new_file):
    monkeypatch.setenv("CC", "gcc" if compiler == "gcc" else clang("clang"))
    project.write("src/a.c", ANSWER.replace('"value.h"', include))
    for name in ("first/sub/other.h", "last/value.h", "last/sub/value.h"):
        project.write(name, "#define VALUE 1\n")
    flags = ["-isystem", "system", "-isystem", "last"]
    extension = project.extension("a", ["src/a.c"], include_dirs=["absent", "first"], cflags=flags)
    assert extension.load().answer() == 1
    age(extension)

    project.write(new_file, "#define VALUE 2\n")

    assert extension.load().answer() == 2


def test_a_header_that_is_only_probed_for_is_seen_coming_and_going(project, age):
    project.write("a.c", 'int has(void) {\n#if __has_include("maybe.h")\nreturn 1;\n#endif\nreturn 0; }')
    extension = project.extension("a", ["a.c"])
    header = project.write("maybe.h", "")
    assert extension.load().has() == 1
    age(extension)

    header.unlink()
    assert extension.load().has() == 0
    project.write("maybe.h", "")
    assert extension.load().has() == 1


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"cflags": ["-isystem", "inc", "-include", "value.h"]}, {}),
        ({"cflags": ["-isystem", "inc", "-include", "value.h", "-MMD", "-MF", "a.d", "-Wp,-MMD,b.d"]}, {}),
        ({"cflags": ["-imacros", "inc/value.h"]}, {}),
        ({"cflags": ["-include", "value.h"]}, {"C_INCLUDE_PATH": "inc"}),
        ({}, {"CPPFLAGS": "-idirafter inc -include value.h"}),
    ],
)
def test_a_header_is_tracked_however_it_comes_in(project, age, monkeypatch, fields, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    project.write("a.c", "int answer(void) { return VALUE; }")
    extension = project.extension("a", ["a.c"], **fields)

    for value in (1, 2):
        project.write("inc/value.h", f"#define VALUE {value}\n")
        assert extension.load().answer() == value
        age(extension)
    assert not any(project.root.glob("*.d"))


@pytest.mark.parametrize(
    ("start", "condition"),
    [
        ('#define NAME "maybe.h"', "__has_include(NAME)"),
        ("#define HAS(x) __has_include(x)", "HAS(<maybe.h>)"),
        ("", "__has_include(GIVEN)"),
    ],
)
def test_a_header_that_is_probed_for_through_a_macro_is_seen(project, start, condition):
    project.write("a.c", f"{start}\nint has(void) {{\n#if {condition}\nreturn 1;\n#endif\nreturn 0; }}")
    extension = project.extension(
        "a", ["a.c"], include_dirs=["."], defines={"GIVEN": '"maybe.h"'} if not start else {}
    )
    assert extension.load().has() == 0

    project.write("maybe.h", "")

    assert extension.load().has() == 1


def test_a_header_that_pragma_once_skipped_is_tracked(project):
    project.write(
        "a.c",
        '#include "p/v.h"\n#include "q/v.h"\n#ifndef MORE\n#define MORE 0\n#endif\nint f(void) { return MORE; }',
    )
    shutil.copytree(project.write("p/v.h", "#pragma once").parent, project.root / "q")
    extension = project.extension("a", ["a.c"])
    assert extension.load().f() == 0

    project.write("q/v.h", "#pragma once\n#define MORE 1")

    assert extension.load().f() == 1


def test_the_users_own_precompiled_header_is_tracked(project):
    for value in (1, 2):
        extension = project.answer(value)
        subprocess.run(["gcc", "-O3", "-fPIC", "value.h"], cwd=project.root, check=True)
        assert extension.load().answer() == value


def test_a_link_that_is_pointed_elsewhere_is_seen(project, age):
    project.write("a.c", ANSWER)
    link = project.root / "a-link-with-a-long-name"
    extension = project.extension("a", ["a.c"], cflags=["-isystem", str(link)])

    for value in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(project.write(f"v{value}/value.h", f"#define VALUE {value}\n").parent)
        assert extension.load().answer() == value
        age(extension)


def test_a_response_file_and_an_embedded_file_are_tracked(project):
    project.write(
        "a.c",
        r"""
        #define EMBED(path) __asm__(".section .rodata\nblob: .incbin \"" path "\"\n.text")
        EMBED("blob.bin");
        extern const char blob[] __attribute__((visibility("hidden")));
        int answer(void) { return VALUE + blob[0] - '0'; }
        """,
    )
    extension = project.extension("a", ["a.c"], cflags=["@flags.txt"])

    for value, blob in ((10, 1), (20, 1), (20, 2)):
        project.write("flags.txt", f"-DVALUE={value}")
        project.write("blob.bin", str(blob))
        assert extension.load().answer() == value + blob


def test_what_the_linker_reads_is_tracked_and_only_relinks(project):
    def archive(folder, value):
        source = project.write(f"{folder}/part.c", f"int part(void) {{ return {value}; }}")
        subprocess.run(
            "gcc -fPIC -c part.c && ar rc libpart.a part.o", shell=True, cwd=source.parent, check=True
        )

    project.write(
        "a.c", "int part(void);\nint answer(void) { return part(); }\nint other(void) { return 0; }"
    )
    project.write("exports.map", "{ global: *; };")
    flags = ["-Wl,--version-script=exports.map"]
    extension = project.extension(
        "a", ["a.c"], libraries=["part"], library_dirs=["first", "last"], ldflags=flags
    )
    for folder, value in (("last", 1), ("last", 2), ("first", 3)):
        archive(folder, value)
        assert extension.load().answer() == value

    project.write("exports.map", "{ global: answer; local: *; };")
    assert dir(extension.load()) == ["answer"]
    assert project.compiled() == ["a.c"]


@pytest.mark.parametrize("variable", ["CFLAGS", "CPPFLAGS", "CPATH"])
def test_the_environment_is_read_at_each_load(project, monkeypatch, variable):
    project.write("a.c", ANSWER)
    extension = project.extension("a", ["a.c"])

    for value in (1, 2):
        folder = project.write(f"v{value}/value.h", f"#define VALUE {value}\n").parent
        monkeypatch.setenv(variable, str(folder) if variable == "CPATH" else f"-I{folder}")
        assert extension.load().answer() == value


WHICH_COMPILER = "int is_clang(void) {\n#ifdef __clang__\nreturn 1;\n#endif\nreturn 0; }"


def test_another_compiler_is_a_miss_also_behind_a_wrapper(project, monkeypatch):
    project.use("gcc")
    project.write("a.c", WHICH_COMPILER)
    extension = project.extension("a", ["a.c"])
    assert extension.load().is_clang() == 0

    # The wrapper stays as it is, but the gcc that it finds is now another program.
    (project.folder / "early").mkdir()
    (project.folder / "early/gcc").symlink_to(clang("clang"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{project.folder / 'early'}:{os.environ['PATH']}")
        assert extension.load().is_clang() == 1
    assert extension.load().is_clang() == 0

    project.wrapper("cc", clang("clang"))
    assert extension.load().is_clang() == 1


def test_ccache_may_stand_before_the_compiler(project, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(project.folder / "ccache"))
    monkeypatch.setenv("CXX", f"{program('ccache')} g++")
    project.write("a.cpp", '#include <value.h>\nextern "C" int answer() { return VALUE; }')
    extension = project.extension("a", ["a.cpp"], include_dirs=["first", "last"])

    for name, value in (("last", 1), ("last", 2), ("first", 3)):
        project.write(f"{name}/value.h", f"#define VALUE {value}\n")
        assert extension.load().answer() == value

    assert any((project.folder / "ccache").iterdir())
    monkeypatch.setenv("CXX", "g++")
    assert project.extension("a", ["a.cpp"], include_dirs=["first", "last"]).status().origin == "cache"


def test_a_failure_is_forgotten_once_its_cause_is_gone(project):
    extension = project.answer()
    (project.root / "value.h").unlink()
    with pytest.raises(opkiln.BuildError, match=r"value\.h"):
        extension.load()

    project.write("value.h", "#define VALUE 2\n")

    assert extension.ops.answer() == 2


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("answer.c", "int answer(void) { return 2; }"),
        ("last/value.h", "#define VALUE 2"),
        ("first/value.h", "#define VALUE 2"),
    ],
)
def test_an_edit_during_the_compile_never_leaves_stale_code(project, moment, name, text):
    def original():
        (project.root / "first/value.h").unlink(missing_ok=True)
        project.write(
            "answer.c", "#define HEADER <value.h>\n#include HEADER\nint answer(void) { return VALUE; }"
        )
        project.write("last/value.h", "#define VALUE 1\n")

    original()
    (project.root / "first").mkdir()
    edit = f"[ -e edited ] || {{ touch edited; echo '{text}' > {name}; }}"
    project.before_each_compile(edit if moment == "before" else f'gcc "$@"; {edit}; exit 0')
    extension = project.extension("answer", ["answer.c"], include_dirs=["first", "last"])

    assert extension.load().answer() == 2
    assert extension.load().answer() == 2
    original()
    assert extension.load().answer() == 1


def test_a_source_that_never_holds_still_is_built_but_not_remembered(project):
    extension = project.answer()
    project.before_each_compile('gcc "$@"; echo "// more" >> value.h; exit 0')

    assert extension.load().answer() == 1

    assert project.cached("manifests/*") == []


def test_an_undefined_symbol_is_an_exception_at_load(project):
    project.write("a.c", "int nowhere(void);\nint answer(void) { return nowhere(); }")

    with pytest.raises(opkiln.LoadError, match="nowhere"):
        project.extension("a", ["a.c"]).load()


@pytest.mark.parametrize("damage", ["truncate", "empty", "garble", "remove"])
@pytest.mark.parametrize(
    "victims", ["libraries/*/*.so", "manifests/*", "libraries/*/* objects/*/*", "*/*/.contents"]
)
def test_damage_to_the_cache_is_repaired(project, victims, damage):
    project.answer(6).build()
    paths = [path for pattern in victims.split() for path in (project.cache / "v1").glob(pattern)]
    assert paths

    for path in paths:
        data, before = path.read_bytes(), path.stat()
        half = len(data) // 2
        garbled = data[:half] + bytes(byte ^ 1 for byte in data[half:])
        path.write_bytes({"truncate": data[:half], "garble": garbled}.get(damage, b""))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if damage == "remove":
            path.unlink()

    assert project.run(LOAD_ANSWER) == "6"
    project.compiled()
    assert project.run(LOAD_ANSWER) == "6"
    assert project.compiled() == []
