import os
import shutil
import subprocess
import sys
import textwrap

import pytest

import opkiln
from tests.resolve.test_concurrency import WITHOUT_LOCKS
from tests.support import program, python_module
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


HEAD = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_library(p SHARED p.c)\n"


def small(project, lists, source, **fields):
    project.write("CMakeLists.txt", HEAD + textwrap.dedent(lists))
    project.write("p.c", source)
    return project.extension("p", cmake={"target": "p"}, **fields)


def backdate(project, name, text):
    os.utime(project.write(name, text), (1e9, 1e9))


def archive(project, name, value):
    """Writes lib/libNAME.a, whose function NAME returns the value."""
    source = project.write(f"lib/{name}.c", f"int {name}(void) {{ return {value}; }}")
    subprocess.run(
        f"gcc -c {name}.c && ar rc lib{name}.a {name}.o", shell=True, cwd=source.parent, check=True
    )
    os.utime(source.with_name(f"lib{name}.a"), (1e9, 1e9))


def test_generated_files_follow_their_scripts_and_inputs_whatever_their_dates(project):
    extension = small(
        project,
        """
        set(S ${CMAKE_SOURCE_DIR})
        add_custom_command(OUTPUT a.h COMMAND sh ${S}/a.sh > a.h)
        add_custom_command(OUTPUT b.in COMMAND cp -p ${S}/b.txt b.in DEPENDS b.txt)
        add_custom_command(OUTPUT b.h COMMAND cp -p b.in b.h DEPENDS ${CMAKE_BINARY_DIR}/b.in)
        add_custom_command(OUTPUT ${S}/c.h COMMAND cp c.txt c.h DEPENDS c.txt WORKING_DIRECTORY ${S})
        add_custom_command(OUTPUT d.h COMMAND sh ${S}/d.sh ${S} DEPFILE d.d)
        execute_process(COMMAND sh e.sh WORKING_DIRECTORY ${S} OUTPUT_VARIABLE E OUTPUT_STRIP_TRAILING_WHITESPACE)
        target_compile_definitions(p PRIVATE E=${E})
        target_sources(p PRIVATE a.h b.h ${S}/c.h d.h)
        target_include_directories(p PRIVATE ${CMAKE_BINARY_DIR})
        add_custom_command(TARGET p POST_BUILD COMMAND cp $<TARGET_FILE:p> ${S}/copy.so)
        """,
        "".join(f'#include "{name}.h"\n' for name in "abcd") + "int sum(void) { return A + B + C + D + E; }",
    )
    project.write("d.sh", 'cp "$1/d.txt" d.h; echo "d.h: $1/d.txt" > d.d')
    texts = {"a.sh": "echo '#define A {}'", "e.sh": "echo {}"}
    texts |= {f"{name}.txt": f"#define {name.upper()} {{}}" for name in "bcd"}
    for name, text in texts.items():
        project.write(name, text.format(0))
    assert extension.load().sum() == 0

    for total, (name, text) in enumerate(texts.items(), 1):
        backdate(project, name, text.format(1))
        assert (name, extension.load().sum()) == (name, total)
    assert project.extension("p", cmake={"target": "p"}).status().origin == "cache"


def test_what_flags_name_is_an_input(project):
    extension = small(
        project,
        """
        set(S ${CMAKE_SOURCE_DIR})
        target_compile_options(p PRIVATE -MMD @${S}/flags.rsp -I${S}/early)
        target_include_directories(p SYSTEM PRIVATE system)
        target_link_options(p PRIVATE -Wl,--version-script=${S}/p.map)
        target_link_libraries(p PRIVATE one ${S}/lib/libtwo.a)
        """,
        "#include <value.h>\nint one(void), two(void), three(void);\nint more(void) { return 9; }\n"
        "int sum(void) { return VALUE + FLAG + one() + two() + three(); }",
        libraries=["three"],
        library_dirs=["lib"],
    )
    project.write("system/value.h", "#define VALUE 0")
    project.write("flags.rsp", "-DFLAG=0")
    project.write("p.map", "{ global: sum; local: *; };")
    for name in ("one", "two", "three"):
        archive(project, name, 0)
    assert (extension.load().sum(), dir(extension.ops)) == (0, ["sum"])

    changes = [
        (backdate, "system/value.h", "#define VALUE 1"),
        (backdate, "early/value.h", "#define VALUE 2"),
        (backdate, "flags.rsp", "-DFLAG=1"),
        *((archive, name, 1) for name in ("one", "two", "three")),
    ]
    for total, (change, name, value) in enumerate(changes, 1):
        change(project, name, value)
        assert (name, extension.load().sum()) == (name, total)
    backdate(project, "p.map", "{ global: sum; more; local: *; };")
    assert extension.load().more() == 9


def test_a_header_that_is_generated_no_longer_does_not_linger(project):
    folders = "target_include_directories(p PRIVATE ${CMAKE_BINARY_DIR} include)\n"
    project.write("include/value.h", "#define VALUE 1")
    project.write("value.in", "#define VALUE 2")

    for lists, value in (("", 1), ("configure_file(value.in value.h)", 2), ("", 1)):
        extension = small(project, folders + lists, "#include <value.h>\nint value(void) { return VALUE; }")
        assert extension.load().value() == value


def test_a_recursive_glob_does_not_find_the_tree_in_a_cache_inside_the_project(project, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(project.root / ".cache"))
    lists = "enable_language(CXX)\nfile(GLOB_RECURSE all *.c *.cpp)\ntarget_sources(p PRIVATE ${all})"
    extension = small(project, lists, "int parts;\nint total(void) { return parts; }")
    assert (extension.load().total(), extension.status().origin) == (0, "build")
    assert "main" not in dir(extension.ops)
    assert project.extension("p", cmake={"target": "p"}).status().origin == "cache"

    opkiln.load_inline("other", "int other;", framework="ctypes")
    with pytest.raises(opkiln.BuildError, match=r"finds \S+main\.cpp.*OPKILN_CACHE_DIR"):
        extension.load()
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(project.cache))
    shutil.rmtree(project.root / ".cache")
    assert extension.load().total() == 0


def test_an_exported_variable_that_cmake_does_not_read_is_named(project, monkeypatch):
    archive(project, "zed", 7)
    monkeypatch.setenv("ZED_LIBRARY", str(project.root / "lib/libzed.a"))
    monkeypatch.setenv("ZED_HINT", "/nowhere")
    lists = "find_library(ZED_LIBRARY zed HINTS $ENV{ZED_HINT})\ntarget_link_libraries(p ${ZED_LIBRARY})"
    extension = small(project, lists, "int zed(void);\nint value(void) { return zed(); }")

    with pytest.raises(opkiln.BuildError, match=r'environment has ZED_LIBRARY, but.*"options"'):
        extension.load()

    options = {"ZED_LIBRARY": os.environ["ZED_LIBRARY"]}
    assert extension.specialize("given", cmake={"options": options}).ops.value() == 7


def test_a_library_that_needs_python_does_not_fail_cmakes_test_of_the_compiler(project, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(project.folder / "my cache"))
    project.write("needy.c", "int Py_IsInitialized(void);\nint needy(void) { return Py_IsInitialized(); }")
    subprocess.run(["gcc", "-shared", "-fPIC", "needy.c", "-o", "libneedy.so"], cwd=project.root, check=True)
    source = "int needy(void);\nint value(void) { return needy(); }"

    assert small(project, "", source, libraries=["needy"], library_dirs=["."]).ops.value() == 1
    with pytest.raises(opkiln.BuildError, match=r"(?s)-labsent.*'library_dirs'.*making the CMake target"):
        small(project, "", source, libraries=["absent"]).load()


def test_a_project_that_enables_cuda_is_told_of_the_cuda_field(project, monkeypatch, caplog):
    program("nvcc")

    project.write("k.cu", 'extern "C" int value() { return __CUDACC_VER_MAJOR__ > 0; }')
    extension = small(
        project,
        "enable_language(CUDA)\ntarget_sources(p PRIVATE k.cu)\nset_target_properties(p PROPERTIES CUDA_ARCHITECTURES 80)",
        "int unused;",
    )

    with monkeypatch.context() as patch, pytest.raises(opkiln.BuildError, match='cuda="required"'):
        patch.setenv("CUDACXX", "/nowhere/nvcc")
        extension.load()
    assert extension.ops.value() == 1 and 'cuda="required"' in caplog.text

    assert extension.specialize("gpu", cuda="required", cuda_archs="8.0").ops.value() == 1
