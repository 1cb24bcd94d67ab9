"""Building and loading, with a few lines of C."""

import ctypes
import json
import logging
import os
import pty
import re
import subprocess
import sys
import time

import pytest

import opkiln
from opkiln._builder import progress, scan
from opkiln._platform import cpu
from opkiln._toolchain import flags
from tests.support import LOAD_ANSWER, finish


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, project):
    project.use(request.param)
    return request.param


def test_c_and_cxx_build_with_every_field(project, compiler):
    project.write("include/base.h", "#define BASE 1000\n")
    project.write(
        "src/plain.c",
        """
        #include <base.h>
        #include <math.h>
        #ifdef ONLY_CXX
        #error cxxflags reached C
        #endif
        int helper(void);
        int plain(int class) { return BASE + BOTH + NUMBER + OFF + BARE + helper() + (int)cbrt(class); }
        const char *text(void) { return TEXT; }
        """,
    )
    project.write(
        "src/deep/rich.cc",
        """
        #include <omp.h>
        #include <string>
        extern "C" int rich() { return std::stoi("20") + BOTH + ONLY_CXX + (omp_get_max_threads() > 0); }
        """,
    )
    helper = project.write("lib/helper.c", "int helper(void) { return 50000; }")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", helper, "-o", helper.with_name(f"libhelper_{compiler}.so")], check=True
    )
    text = """a 'b' $HOME `c` ; é"""

    ops = project.extension(
        "mixed",
        ["src/**/*.c*"],
        include_dirs=["include"],
        defines={"NUMBER": 30, "OFF": False, "BARE": None, "TEXT": f'"{text}"'},
        cflags=["-DBOTH=200"],
        cxxflags=["-DONLY_CXX=4"],
        libraries=[f"helper_{compiler}"],
        library_dirs=["lib"],
        openmp=True,
    ).load()

    ops.text.restype = ctypes.c_char_p
    assert (ops.plain(8), ops.rich(), ops.text().decode()) == (51233, 225, text)
    assert dir(ops) == ["plain", "rich", "text"]
    assert isinstance(ops.plain, ctypes._CFuncPtr)


def test_a_rebuilt_library_has_its_own_statics(project, compiler):
    source = 'inline int &kept() {{ static int value = {}; return value; }}\nextern "C" int get() {{ return kept()++; }}'
    extension = project.extension("statics", ["a.cpp"])
    for value in (10, 20):
        project.write("a.cpp", source.format(value))
        assert extension.load().get() == value


def test_a_function_named_like_one_of_libc_is_the_users_own(project):
    project.write("a.c", "int step(void) { return 7; }")
    project.write("b.c", "int step(void);\nint call(void) { return step(); }")

    assert project.extension("own", ["*.c"]).ops.call() == 7


def test_load_inline_sees_headers_beside_it_and_errors_name_a_real_file(project):
    project.write("value.h", "#define VALUE 4\n")
    code = '#include "value.h"\nextern "C" int f() { return VALUE; }'

    assert opkiln.load_inline("inlined", code, framework="ctypes", root=project.root).f() == 4

    with pytest.raises(opkiln.BuildError) as caught:
        opkiln.load_inline("inlined", "\nint f() { return oops; }", framework="ctypes")
    path, line = str(caught.value).split(":")[:2]
    with open(path) as file:
        assert "oops" in file.readlines()[int(line) - 1]


def test_editing_one_of_ten_files_compiles_one(project):
    for number in range(10):
        project.write(f"f{number}.c", f"int f{number}(void) {{ return {number}; }}")
    extension = project.extension("ten", ["*.c"])
    assert extension.ops.f3() == 3
    assert len(project.compiled()) == 10

    project.write("f3.c", "int f3(void) { return 33; }")

    assert (extension.load().f3(), extension.ops.f3(), extension.ops.f9()) == (33, 33, 9)
    assert project.compiled() == ["f3.c"]


def test_files_compile_in_parallel(project, monkeypatch):
    monkeypatch.setenv("OPKILN_JOBS", "2")
    project.write("a.c", "int a(void) { return 1; }")
    project.write("b.c", "int b(void) { return 2; }")
    project.before_each_compile(
        """
        touch "$source.started"
        for try in $(seq 500); do [ -e a.c.started -a -e b.c.started ] && exec gcc "$@"; sleep 0.02; done
        exit 1
        """
    )

    assert project.extension("both", ["*.c"]).ops.b() == 2


def test_force_compiles_again_and_build_does_not_load(project):
    extension = project.answer()
    path = extension.build()
    with open("/proc/self/maps", "rb") as maps:
        assert bytes(path) not in maps.read()
    project.compiled()

    assert extension.build(force=True) == path
    assert extension.load(force=True).answer() == 1
    assert project.compiled() == ["answer.c", "answer.c"]


def test_a_warm_load_is_silent_starts_no_process_and_imports_no_builder(project):
    project.answer(5).build()

    done = finish(
        project.start(
            f"""
            import os, sys
            before = dict(os.environ), list(sys.path), os.getcwd()
            def watch(event, arguments):
                assert event not in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.exec", "os.system")
            sys.addaudithook(watch)
            {LOAD_ANSWER}
            assert before == (dict(os.environ), sys.path, os.getcwd())
            assert not {{"setuptools", "subprocess", "opkiln._builder"}} & set(sys.modules)
            """
        )
    )

    assert (done.returncode, done.stdout, done.stderr) == (0, "5\n", "")
    assert sorted(path.name for path in project.root.iterdir()) == ["answer.c", "value.h"]


def test_the_library_and_its_manifests_hold_no_path_of_project_or_environment(project):
    project.write("a.c", "const char *file(void) { return __FILE__; }")
    ops = project.extension(
        "paths", [project.root / "a.c"], cflags=["-g", f"-I{project.root}/include"]
    ).load()

    ops.file.restype = ctypes.c_char_p
    assert ops.file().removeprefix(b"./") == b"a.c"
    for path in [*project.cached("manifests/*"), *project.cached("libraries/*/*")]:
        assert os.fsencode(project.folder) not in path.read_bytes()
        assert os.fsencode(sys.prefix) not in path.read_bytes()


def test_march_native_is_keyed_on_the_cpu_and_recorded(project, monkeypatch):
    extension = project.answer(cflags=["-march=native"])
    record = json.loads(extension.build().with_name("record.json").read_text())
    assert (record["format"], record["framework"], record["machine"]) == (1, "ctypes", os.uname().machine)
    assert record["cpu"] and set(record["cpu"]) <= cpu.features()
    project.compiled()

    monkeypatch.setattr(cpu, "identity", lambda: ["another CPU"])

    extension.build()
    assert project.compiled() == ["answer.c"]


def test_an_unknown_operator_offers_the_nearest(project):
    with pytest.raises(AttributeError, match=r"no operator 'anwser'\. Did you mean 'answer'"):
        project.answer().ops.anwser  # noqa: B018
    project.write("b.cpp", "int mangled() { return 1; }")
    with pytest.raises(AttributeError, match='extern "C"'):
        project.extension("b", ["b.cpp"]).ops.mangled  # noqa: B018


def test_a_build_error_leads_with_the_first_error_and_gives_command_and_log(project, compiler):
    source = project.write(
        "bad.c", '#warning "only a warning"\nint f(void) { return first; }\nint g = second;\n'
    )

    with pytest.raises(opkiln.BuildError) as caught:
        project.extension("bad", ["bad.c"]).load()

    message = str(caught.value)
    assert re.match(rf"{re.escape(str(source))}:2:\d+: error: .*'first'", message)
    assert re.search(r"command: .* -c \S+bad.c", message)
    with open(re.search("full log: (.*)", message)[1]) as log:
        assert "second" in log.read()


def test_an_error_inside_a_system_template_leads_with_the_users_line(project, compiler):
    source = project.write(
        "bad.cpp", "#include <algorithm>\nstruct A {};\nvoid f(A *a) {\n  std::sort(a, a + 2);\n}\n"
    )

    with pytest.raises(opkiln.BuildError, match=rf"^{re.escape(str(source))}:4: error: "):
        project.extension("bad", ["bad.cpp"]).load()


@pytest.mark.parametrize(
    ("code", "fields", "message"),
    [
        ("#include <nowhere.h>", {}, r"(?s)nowhere\.h.*'include_dirs'"),
        ("", {"libraries": ["nowhere"]}, r"(?s)cannot find -lnowhere.*'library_dirs'.*while linking"),
        ("", {"cflags": ["-fno-such-flag"]}, "-fno-such-flag"),
    ],
)
def test_other_failures_name_cause_and_remedy(project, code, fields, message):
    project.write("a.c", code)

    with pytest.raises(opkiln.BuildError, match=message):
        project.extension("a", ["a.c"], **fields).load()


def test_a_missing_source_is_named_with_its_nearest(project):
    project.answer()

    with pytest.raises(opkiln.DeclarationError, match=r"answr\.c does not exist\. Did you mean 'answer\.c'"):
        project.extension("a", ["answr.c"]).load()
    with pytest.raises(opkiln.DeclarationError, match=r"'csrc/\*\.c' matches no source file"):
        project.extension("a", ["csrc/*.c"]).load()


def test_a_missing_compiler_is_named_with_its_remedy(project):
    project.answer()

    assert "'gcc-99', named by CC, was not found" in project.fail(LOAD_ANSWER, CC="gcc-99")
    assert "UnavailableError: no C compiler is on the PATH. Install" in project.fail(
        LOAD_ANSWER, CC=None, PATH="/no"
    )


def test_a_missing_python_h_is_named_with_its_remedy(project, monkeypatch):
    monkeypatch.setattr("sysconfig.get_paths", lambda scheme: {"include": "/no", "platinclude": "/no"})

    with pytest.raises(opkiln.UnavailableError, match=r"/no/Python\.h does not exist.*python3-dev"):
        project.answer(framework="torch").load()


def test_a_slow_build_says_so_on_stderr_in_plain_lines(project):
    project.answer()
    project.before_each_compile("sleep 2")

    done = finish(project.start(LOAD_ANSWER))

    assert done.stdout == "1\n"
    assert re.fullmatch(r"opkiln: building answer.*\nopkiln: built answer in \d+\.\d s\n", done.stderr)


def test_on_a_terminal_one_line_is_redrawn(project):
    project.answer()
    project.before_each_compile("sleep 2")
    screen, terminal = pty.openpty()

    subprocess.run(
        [sys.executable, "-c", f"import opkiln; {LOAD_ANSWER}"],
        cwd=project.root,
        env=os.environ | {"TERM": "xterm"},
        stderr=terminal,
        check=True,
    )

    shown = os.read(screen, 10_000).decode()
    assert shown.count("\r\x1b[Kopkiln: building answer") >= 2
    assert shown.count("\n") == 1


def test_a_build_of_many_files_says_how_many_are_done_and_how_long_the_rest_may_take(
    project, monkeypatch, capsys
):
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.setattr(progress, "_PLAIN_INTERVAL_SECONDS", 0.1)
    sources = [project.write(f"{name}.c", f"int {name};") for name in "abcd"]
    project.before_each_compile("sleep 1.5")

    project.extension("many", sources).build()

    said = capsys.readouterr().err
    assert "opkiln: building many: compiling 4 files, 0 done\n" in said
    left = dict(re.findall(r"compiling 4 files, (\d) done, about (\d+) s left\n", said))
    assert int(left["1"]) > int(left["3"])


def test_the_logger_hears_of_builds_and_commands(project, caplog):
    with caplog.at_level(logging.DEBUG, "opkiln"):
        project.answer().load()

    assert any(record.levelname == "INFO" and "built answer" in record.message for record in caplog.records)
    assert any(record.levelname == "DEBUG" and " -c " in record.message for record in caplog.records)


def test_progress_is_not_shown_twice_where_the_logger_writes_to_stderr(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "_MOMENT_SECONDS", 0)
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])

    with caplog.at_level(logging.INFO), progress.Progress("building a", "built a"):
        time.sleep(0.1)

    assert re.fullmatch(r"building a\nbuilt a in \d+\.\d s\n", capsys.readouterr().err)


@pytest.mark.parametrize("prefix", ["R", "u8R", "LR"])
def test_a_raw_string_hides_no_include(prefix):
    text = f'auto s = {prefix}"-(\n/* )-";\n#include "a.h"\n/* */'

    assert ("include", '"a.h"') in scan.File(text).statements


def test_a_response_file_may_quote_the_name_of_an_input(project):
    script = project.write("a b.map", "")
    response = project.write("flags.rsp", '-Wl,--version-script="a b.map"')

    assert flags.named_files(["@flags.rsp"], str(project.root)) == [str(response), str(script)]


def test_a_forgotten_openmp_is_named(project):
    project.write("a.c", "int omp_get_max_threads(void);\nint f(void) { return omp_get_max_threads(); }")

    assert "Set 'openmp' to true" in project.fail("opkiln.load('a', ['a.c'], framework='ctypes')")


def test_a_sanitizer_that_was_not_preloaded_is_an_error_and_no_exit(project):
    project.use("gcc")  # clang links no runtime, so its library only lacks symbols
    with pytest.raises(opkiln.LoadError, match=r"needs libasan\.so.*`opkiln run --sanitize`"):
        project.answer(cflags=["-fsanitize=address"]).load()


def test_a_library_folder_that_the_dynamic_linker_cannot_search_is_named(project):
    project.write("a:b/libx.so", "")

    with pytest.raises(opkiln.UnavailableError, match="splits at ':'"):
        project.answer(library_dirs=["a:b"]).load()
