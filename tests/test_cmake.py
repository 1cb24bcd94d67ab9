import os
import shutil
import sys

import pytest

import opkiln
from tests.support import python_module
from tests.test_concurrency import WITHOUT_LOCKS
from tests.torch_builds import needs_cpu_build

LISTS = """
    cmake_minimum_required(VERSION 3.18)
    project(sums C)
    set(OPTION 0 CACHE STRING "")
    file(STRINGS digit.txt READ_IN)
    configure_file(config.h.in config.h)
    file(GLOB parts parts/*.c)
    add_subdirectory(helper)
    add_library(sums SHARED main.c ${parts})
    target_include_directories(sums PRIVATE ${CMAKE_BINARY_DIR} first include)
    target_link_libraries(sums helper)
    add_library(archive STATIC main.c)
"""
MAIN = """
    #include <value.h>
    #include "config.h"
    int helper(void), parts;
    int total(void) { return VALUE + CONFIGURED + helper() + parts; }
"""
LOAD = "print(opkiln.load('sums', framework='ctypes', cmake={'source_dir': '.', 'target': 'sums'}).total())"


def part(value):
    return f"extern int parts;\n__attribute__((constructor)) static void add(void) {{ parts += {value}; }}"


@pytest.fixture
def sums(project):
    project.write("CMakeLists.txt", LISTS)
    project.write("main.c", MAIN)
    project.write("digit.txt", "0")
    project.write("include/value.h", "#define VALUE 1")
    project.write("config.h.in", "#define CONFIGURED (@OPTION@ + @READ_IN@ + 0)\n")
    project.write("parts/a.c", part(10))
    project.write(
        "helper/CMakeLists.txt",
        "add_library(helper SHARED h.c)\nset_target_properties(helper PROPERTIES VERSION 1.2)",
    )
    project.write("helper/h.c", "int helper(void) { return 100; }")
    return project.extension("sums", cmake={"source_dir": ".", "target": "sums"})


def compiled(project):
    """Without the files by which CMake tries the compiler."""
    return [name for name in project.compiled() if not name.startswith(("CMake", "testC"))]


def test_each_kind_of_change_rebuilds_only_what_it_must(project, sums):
    before = set(project.root.rglob("*"))
    assert sums.ops.total() == 111
    assert compiled(project) == ["a.c", "h.c", "main.c"]
    assert set(project.root.rglob("*")) == before

    for name, text, total, recompiled in [
        ("parts/a.c", part(20), 121, ["a.c"]),
        ("include/value.h", "#define VALUE 2", 122, ["main.c"]),
        ("first/value.h", "#define VALUE 3", 123, ["main.c"]),
        ("config.h.in", "#define CONFIGURED (@OPTION@ + @READ_IN@ + 1)\n", 124, ["main.c"]),
        ("digit.txt", "1", 125, ["main.c"]),
        ("parts/b.c", part(30), 155, ["b.c"]),
        ("helper/h.c", "int helper(void) { return 200; }", 255, ["h.c"]),
        ("CMakeLists.txt", LISTS.replace("OPTION 0", "OPTION 1"), 256, ["main.c"]),
    ]:
        # Dated back, so that ninja alone would see nothing to do.
        os.utime(project.write(name, text), (1e9, 1e9))
        assert (name, sums.load().total(), compiled(project)) == (name, total, recompiled)

    assert sums.load(force=True).total() == 256
    assert compiled(project) == ["a.c", "b.c", "h.c", "main.c"]


def test_a_warm_load_starts_no_process_needs_no_tree_and_serves_a_copy(project, sums):
    assert sorted(path.name for path in sums.build().parent.glob("*.so*")) == [
        "libhelper.so.1.2",
        "libsums.so",
    ]
    shutil.rmtree(project.cache / "v1/trees")
    copy = shutil.copytree(project.root, project.folder / "copy")

    printed = project.run(f"{LOAD}\nimport sys; print('subprocess' in sys.modules)", cwd=copy)

    assert printed.split() == ["111", "False"]


def test_options_and_defines_make_siblings_and_a_removed_option_does_not_linger(project, sums):
    project.write(
        "helper/h.c", "#ifndef H\n#define H 100\n#endif\nint helper(void) { return H + sizeof(TEXT) - 8; }"
    )
    base = sums.specialize("base", defines={"TEXT": "\"$a 'b' \""})

    assert base.ops.total() == 111
    assert base.specialize("x", cmake={"options": {"OPTION": 5}}, defines={"H": 300}).ops.total() == 316
    assert base.specialize("x", defines={"H": 400}).ops.total() == 411
    assert base.ops.total() == 111


def test_an_environment_variable_that_a_script_reads_is_an_input(project, sums, monkeypatch):
    project.write("CMakeLists.txt", LISTS.replace("OPTION 0", "OPTION $ENV{SUMS_OPTION}"))

    for value in (1, 2):
        monkeypatch.setenv("SUMS_OPTION", str(value))
        assert sums.load().total() == 111 + value


def test_what_a_script_copies_into_the_tree_is_an_input(project):
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.18)
        project(copies NONE)
        set(CMAKE_C_COMPILER_FORCED ON)
        enable_language(C)
        file(COPY a.c include DESTINATION .)
        add_library(copies SHARED ${CMAKE_BINARY_DIR}/a.c)
        """,
    )
    project.write("a.c", '#include "include/value.h"\nint answer(void) { return VALUE; }')
    extension = project.extension("copies", cmake={"target": "copies"})

    for value in (1, 2):
        os.utime(project.write("include/value.h", f"#define VALUE {value}"), (1e9, 1e9))
        assert extension.load().answer() == value


def test_a_failed_build_leads_with_the_error_and_leaves_no_stale_object(project, sums):
    sums.load()
    project.write("helper/h.c", "int helper(void) { return 900; }")
    project.write("main.c", MAIN + "int broken = oops;")
    with pytest.raises(opkiln.BuildError, match=r"^\S+main\.c:5:\d+: error: .*'oops'"):
        sums.load()

    os.utime(project.write("helper/h.c", "int helper(void) { return 100; }"), (1e9, 1e9))
    project.write("main.c", MAIN + "int mended;")

    assert sums.load().total() == 111


def test_without_locks_no_tree_is_shared(project, sums):
    assert project.run(WITHOUT_LOCKS + LOAD) == "111"

    assert project.cached("trees/*/*") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "sum"}, "no target 'sum'. Did you mean 'sums'"),
        ({"target": "archive"}, "is a STATIC_LIBRARY"),
        ({"source_dir": "parts"}, "has no CMakeLists.txt"),
        (
            {"options": {"CMAKE_PROJECT_INCLUDE": "absent.cmake"}},
            r"(?s)^CMake Error at CMakeLists.txt:2.*absent",
        ),
    ],
)
def test_a_wrong_project_is_explained(sums, change, message):
    with pytest.raises(opkiln.OpkilnError, match=message):
        sums.specialize("wrong", cmake=change).load()


@needs_cpu_build
def test_the_running_python_and_the_framework_are_handed_in(project):
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.18)
        project(handed C CXX)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        find_package(pybind11 CONFIG REQUIRED)
        find_package(Torch REQUIRED)
        if(NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
          message(FATAL_ERROR "the user's option must win")
        endif()
        Python_add_library(handed MODULE a.c)
        """,
    )
    project.write("a.c", python_module("handed", "PY_VERSION_HEX"))
    cmake = {"target": "handed", "options": {"CMAKE_BUILD_TYPE": "Debug"}}

    assert project.extension("handed", framework="torch", cmake=cmake).ops.answer() == sys.hexversion


def test_a_mistyped_option_is_warned_of(sums, caplog):
    sums.specialize("typo", cmake={"options": {"OPTON": 1, "OPTION": 2}}).build()

    assert [record.message.split("the option ")[1] for record in caplog.records] == [
        "OPTON. Check its spelling."
    ]
