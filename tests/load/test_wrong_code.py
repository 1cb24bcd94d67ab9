"""A load gives this build's code and the right numbers, or an error."""

import subprocess
import sys

import pytest

import opkiln
from opkiln._base.settings import read_settings
from opkiln._builder.context import open_context
from opkiln._cache.location import writable_store
from opkiln._target import Target
from tests.support import finish, output_of, program

CALLS = "int part(void);\nint answer(void) { return part(); }"


def shared_library(project, path, code, *flags):
    source = project.write(f"{path}.c", code)
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", path, *flags], cwd=project.root, check=True)


def test_specializations_are_told_apart_by_value_not_by_spelling(project):
    for number in range(1, 5):
        project.write(f"v{number}/a.c", f"int part(void) {{ return {number}; }}")
    project.write("answer.c", CALLS)
    part, user = project.extension("part", ["v1/a.c"]), project.extension("user", ["answer.c"])

    def globbed(number):
        return part.specialize("impl", sources=(project.root / f"v{number}").glob("*.c"))

    assert [globbed(number).ops.part() for number in range(1, 5)] == [1, 2, 3, 4]
    assert globbed(2) is globbed(2) is part.specialize("impl", sources=[project.root / "v2/a.c"])
    assert [user.specialize("on", depends=[globbed(number)]).ops.answer() for number in (3, 4)] == [3, 4]


@pytest.mark.parametrize("linked", ["part", "middle"])
def test_two_libraries_of_one_name_are_never_mixed_up(project, linked):
    project.write("answer.c", CALLS)
    for folder, value in (("one", 1), ("copy", 1), ("two", 2)):
        shared_library(
            project,
            f"{folder}/libpart.so",
            f"int part(void) {{ return {value}; }}",
            "-s",
            "-Wl,--build-id=none",
        )
    shared_library(project, "two/libmiddle.so", CALLS, "-Ltwo", "-lpart", "-Wl,-rpath,$ORIGIN")
    shared_library(project, "two/librenamed.so", "int part(void) { return 2; }")
    code = f"""
        def answer(folder, name):
            flags = ["-Wl,--no-as-needed"]
            return opkiln.load(folder, "answer.c", framework="ctypes", libraries=[name], library_dirs=[folder], ldflags=flags).answer()
        print(answer("one", "part"), answer("copy", "part"))
        try:
            print(answer("two", {linked!r}))
        except opkiln.LoadError as error:
            print(error)
        print(answer("two", "renamed"))
    """

    same, refusal, renamed = project.run(code).splitlines()

    assert (same, renamed) == ("1 1", "2")
    assert "two/libpart.so would not be used" in refusal and "one/libpart.so" in refusal


def test_a_linked_library_that_is_rebuilt_is_not_served_stale(project):
    project.write("answer.c", CALLS)
    shared_library(project, "lib/librebuilt.so", "int part(void) { return 1; }")
    extension = project.extension("answer", ["answer.c"], libraries=["rebuilt"], library_dirs=["lib"])
    assert extension.load().answer() == 1

    shared_library(project, "lib/librebuilt.so", "int part(void) { return 2; }")

    with pytest.raises(opkiln.LoadError, match=r"librebuilt\.so has changed.*Restart"):
        extension.load()


@pytest.mark.parametrize("edits", [1, 2, 3, 100])
def test_objects_never_disagree_on_a_header(project, monkeypatch, edits):
    monkeypatch.setenv("OPKILN_JOBS", "1")
    project.write("v.h", "#define V 0\n")
    project.write("a.c", '#include "v.h"\nint a(void) { return V; } /* the longer goes first */')
    project.write("b.c", '#include "v.h"\nint b(void) { return V; }')
    project.before_each_compile(
        f"""n=$(cut -d" " -f3 v.h); case $source in *b.c) [ $n -ge {edits} ] || echo "#define V $((n + 1))" > v.h;; esac"""
    )
    extension = project.extension("pair", ["a.c", "b.c"])

    if edits < 100:
        assert (extension.ops.a(), extension.ops.b()) == (edits, edits)
    else:
        with pytest.raises(opkiln.BuildError, match=r"v\.h changed during each"):
            extension.load()


@pytest.mark.parametrize(
    "fields",
    [
        {"cflags": ["-Iinclude -DV=4"]},
        {"cflags": ["-I include"]},
        {"cflags": ["-isystem /usr/include -DV=4"]},
        {"cflags": ["-DA=1 -DV=4"]},
        {"cflags": ["-DA -DV=4"]},
        {"cflags": ["-I", "-DV=4"]},
        {"cflags": ["-I"], "cxxflags": ["-DV=4"]},
        {"ldflags": ["-Llib -lpart"]},
        {"cudaflags": ["-Iinclude -DV=4"]},
    ],
)
def test_a_flag_that_would_be_swallowed_is_refused(project, fields):
    with pytest.raises(opkiln.DeclarationError, match=r"item"):
        project.answer(**fields).load()


@pytest.mark.parametrize("flag", ["-DBUILD_FLAGS=-O2 -Wall", "-DSUM=1 -2", '-DTEXT="a -O2"'])
def test_a_define_whose_value_looks_like_flags_is_kept(project, flag):
    assert project.answer(42, cflags=[flag]).ops.answer() == 42


def test_a_signal_handlers_timeout_is_not_taken_for_a_fault_of_the_disk(project):
    project.before_each_compile("kill -ALRM $LOADER; sleep 5")
    code = """
        import os, signal
        def expire(*_):
            raise TimeoutError("mine")
        signal.signal(signal.SIGALRM, expire)
        os.environ["LOADER"] = str(os.getpid())
        opkiln.load("answer", "answer.c", framework="ctypes")
    """
    project.answer()

    assert project.fail(code).endswith("\nTimeoutError: mine\n")


def test_folders_and_macros_that_only_look_like_two_flags_are_kept(project):
    project.write("my - copy -old/value.h", "#define VALUE (SUM)\n")
    project.write("src/answer.c", '#include "value.h"\nint Dim = 2;\nint answer(void) { return VALUE; }')

    assert (
        project.extension("a", ["src/answer.c"], cflags=["-Imy - copy -old", "-DSUM=9 -Dim"]).ops.answer()
        == 7
    )


def test_a_pattern_takes_every_source_or_says_what_it_leaves(project, caplog):
    for name in ("a.c", "B.CPP", "c.C", "d.c++"):
        project.write(
            f"s/{name}", f'#ifdef __cplusplus\nextern "C"\n#endif\nint {name[0]}(void) {{ return 1; }}'
        )
    project.write("s/e.f90", "")

    assert dir(project.extension("all", ["s/*"]).load()) == ["B", "a", "c", "d"]
    assert "e.f90, which is not compiled" in caplog.text


@pytest.mark.parametrize(
    ("flags", "has_default"),
    [
        (["-Xptxas", "-O3"], True),
        (["--ptxas-options", "-O1"], True),
        (["-Ofc=min"], True),
        (["-O1"], False),
        (["-Xcompiler", "-O1"], False),
    ],
)
def test_only_a_level_for_the_host_replaces_its_default(project, flags, has_default):
    program("nvcc")
    project.write("a.cu", "")
    request = project.extension("a", ["a.cu"], cudaflags=flags)._handle.request

    with open_context(Target(request, read_settings()), writable_store(str(project.cache))) as context:
        assert (context.flags["cuda"][0] == "-O3") == has_default


def test_a_setup_script_links_its_extra_arguments_after_its_libraries(project):
    for name, code in (
        ("low", "int low(void) { return 7; }"),
        ("high", "int low(void); int high(void) { return low(); }"),
    ):
        project.write(f"{name}.c", code)
        subprocess.run(["gcc", "-fPIC", "-c", f"{name}.c"], cwd=project.root, check=True)
        subprocess.run(["ar", "rcs", f"lib{name}.a", f"{name}.o"], cwd=project.root, check=True)
    project.write("m.cpp", 'extern "C" int high(); extern "C" int answer() { return high(); }')
    project.write(
        "setup.py",
        """
        import setuptools
        from opkiln.compat.torch import BuildExtension
        module = setuptools.Extension("m", ["m.cpp"], libraries=["high"], library_dirs=["."], extra_link_args=["-llow", "-Ofast"])
        setuptools.setup(name="m", ext_modules=[module], cmdclass={"build_ext": BuildExtension})
        """,
    )

    project.use("gcc")
    done = finish(project.spawn([sys.executable, "setup.py", "-q", "build_ext", "-i"]))

    assert (
        project.run("import ctypes, glob; print(ctypes.CDLL('./' + glob.glob('m*.so')[0]).answer())") == "7"
    )
    assert "will flush subnormal numbers" in done.stderr


@pytest.mark.parametrize("variables", [{"LDFLAGS": "-ffast-math"}, {"CC": "gcc -Ofast"}])
def test_fast_math_at_link_leaves_the_programs_arithmetic_alone(project, variables):
    project.answer()
    code = """
        import sys
        print(opkiln.load("answer", ["answer.c"], framework="ctypes").answer(), sys.float_info.min / float("2") > 0)
    """

    assert project.run(code, **variables) == "1 True"


def test_atens_loops_are_right_on_clangs_openmp_runtime(project):
    project.use("clang")
    project.write(
        "sums.cpp",
        """
        #include <ATen/Parallel.h>
        extern "C" int total() {
          const auto part = [](int64_t first, int64_t last, int sum) { while (first < last) sum += first++; return sum; };
          return at::parallel_reduce(0, 1000, 1, 0, part, [](int a, int b) { return a + b; });
        }
        """,
    )
    code = """
        import ctypes, torch
        fields = dict(openmp=True, defines={"NDEBUG": None}, cflags=["-O0"])
        total = ctypes.CDLL(opkiln.Extension("sums", "sums.cpp", framework="torch", **fields).build()).total
        print([torch.set_num_threads(count) or total() for count in (2, 3, 1)])
    """

    assert output_of(project.start(code, OMP_NUM_THREADS=8)) == "[499500, 499500, 499500]"


def test_a_sliced_paddle_source_takes_the_same_side_of_each_if(project):
    project.write(
        "a.cpp",
        """
        #include "paddle/extension.h"
        #define LONGEST PATH_MAX
        #if LONGEST > 260
        extern "C" int is_long() { return 1; }
        #else
        extern "C" int is_long() { return 0; }
        #endif
        """,
    )
    code = """
        import ctypes, paddle
        print(ctypes.CDLL(opkiln.Extension("a", "a.cpp", framework="paddle", cflags=["-O0"]).build()).is_long())
    """

    assert project.run(code) == "1"
