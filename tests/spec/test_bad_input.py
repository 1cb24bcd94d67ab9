"""Large, deep or wrong input gets a quick error that names cause and remedy, and the remedy works."""

import pickle

import numpy
import pytest

import opkiln
from opkiln import _resolve
from tests.support import LOAD_ANSWER

TABLE = '[extensions.{}]\nframework = "ctypes"\nsources = ["answer.c"]\n'


def chain(length):
    return "".join(TABLE.format(f"e{n}") + f'depends = ["e{n + 1}"]\n' for n in range(length)) + TABLE.format(
        f"e{length}"
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("cflags = " + "[" * 2000 + "]" * 2000, "line 4 nests more than 32"),
        ("defines = " + "{a = " * 2000 + "1" + "}" * 2000, "nests more than 32"),
        ("defines." + '"a".' * 2000 + "b = 1", "nests more than 32"),
        ("defines = {V = " + "1" * 5000 + "}", "digits"),
        ("defines = {V = 0x" + "f" * 5000 + "}", "cannot be used"),
        ("#" * 2**23, "larger than 4 MiB"),
        (chain(600), "more than 100"),
    ],
    ids=range(7),
)
def test_a_toml_past_its_limits_is_refused(project, text, problem):
    project.write("opkiln.toml", TABLE.format("x") + text)

    with pytest.raises(opkiln.DeclarationError, match=problem):
        opkiln.Extension.from_file(project.root, "x")


def test_a_toml_within_its_limits_is_read(project):
    marks = "[{." * 100
    flags = f"""cflags = ["-DA={marks}\\"", '-DB={marks}', '''-DC='{marks}''', \"\"\"-DD="{marks}\"\"\"] # {marks}\n"""
    project.write("opkiln.toml", chain(100) + flags)

    extension = opkiln.Extension.from_file(project.root, "e0")

    assert pickle.loads(pickle.dumps(extension)) == extension


@pytest.mark.parametrize(
    "mistake",
    [
        lambda project: project.answer(defines={None: 1, "V": 1}),
        lambda project: project.answer(defines={"V": "\ud800"}),
        lambda project: project.answer(defines={"V": 10**5000}),
        lambda project: project.answer(cflags=["-D\ud800"]),
        lambda project: project.answer(cflags=numpy.array(3)),
        lambda project: project.answer().specialize([]),
        lambda project: project.extension("a", cmake={"target": "\0"}),
        lambda project: opkiln.load_inline("a", "// \ud800", framework="ctypes"),
        lambda project: opkiln.Extension.from_file(None, "a"),
        lambda project: opkiln.Extension.from_file("a\0b", "a"),
        lambda project: opkiln.Extension.from_package([], "a"),
    ],
)
def test_a_wrong_value_is_a_declaration_error(project, mistake):
    with pytest.raises(opkiln.DeclarationError):
        mistake(project)


def test_any_sequence_may_list_architectures_and_levels(project):
    given = {"cuda_archs": [8.0, 9.0], "cpu_variants": ["x86-64", "x86-64-v2"]}

    assert project.answer(**{name: numpy.array(value) for name, value in given.items()}) == project.answer(
        **given
    )


def test_a_deleted_working_directory_matters_only_to_relative_paths(project):
    project.answer(3)
    gone = "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')\n"

    assert (
        project.run(gone + LOAD_ANSWER.replace("framework", f"root={str(project.root)!r}, framework")) == "3"
    )
    assert "DeclarationError: '.' is relative to the working directory" in project.fail(gone + LOAD_ANSWER)
    for words in (["init", "new", "--framework", "ctypes"], ["build", "new/"], ["audit", "a.so"]):
        said = project.fail(f"{gone}from opkiln._cli import main; raise SystemExit(main({words}))")
        assert said.startswith("opkiln: ")


def test_a_load_resolves_each_dependency_once(project, monkeypatch):
    def declare():
        made = []
        for number in range(30):
            made.append(
                project.extension(f"d{number}", ["d.c"], defines={"NAME": f"f{number}"}, depends=list(made))
            )
        return made[-1]

    project.write("d.c", "int NAME(void) { return 5; }")
    declare().status()  # imports its module, which keeps the real `locate`
    last, locate, located = declare(), _resolve.locate, []
    monkeypatch.setattr(
        _resolve, "locate", lambda request, *rest: located.append(request.name) or locate(request, *rest)
    )

    assert last.status().origin == "build"
    assert last.ops.f29() == 5 and located == [f"d{number}" for number in range(30)]
    assert last == declare() and hash(last) == hash(declare())


@pytest.mark.parametrize(
    "text",
    [
        'const char w[] = "' + "QUJD\\n" * 500_000 + '";',
        "#if 0\n" + "' \" " * 200_000 + "\n#endif",
        "int t[] = {" + "1,\n" * 500_000 + "};",
    ],
    ids=["literal", "quotes", "table"],
)
def test_a_large_source_takes_memory_of_its_own_order(project, text):
    project.answer(3)
    project.write("value.h", f"{text}\n#define VALUE 3\n")
    code = (
        f"{LOAD_ANSWER}\nprint([line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0])"
    )

    answer, peak_kib = map(int, project.run(code).split())

    assert answer == 3 and peak_kib < 100_000


@pytest.mark.parametrize(
    ("name", "encoding"), [("answer.c", "utf-16"), ("value.h", "utf-16"), ("answer.c", "utf-32")]
)
def test_a_source_in_another_encoding_is_named(project, name, encoding):
    extension, path = project.answer(3), project.root / name
    text = path.read_text()
    path.write_text(text, encoding)

    with pytest.raises(opkiln.BuildError, match=f"{name} is UTF-16 or UTF-32 text.*Save it as UTF-8"):
        extension.load()

    path.write_text(text, "utf-8-sig")
    assert extension.ops.answer() == 3


def test_device_code_that_calls_into_another_file_is_told_of_rdc(project):
    project.write(
        "a.cu",
        '__device__ int far();\n__global__ void k(int *y) { *y = far(); }\nextern "C" int f() { return 4; }',
    )
    project.write("b.cu", "__device__ int far() { return 1; }")

    with pytest.raises(opkiln.BuildError, match="needs '-rdc=true' in 'cudaflags'"):
        project.extension("far", ["*.cu"], cuda_archs="8.0").load()

    assert project.extension("far", ["*.cu"], cuda_archs="8.0", cudaflags=["-rdc=true"]).ops.f() == 4


@pytest.mark.parametrize(
    ("code", "fields"),
    [("#include <cuda_runtime.h>", {}), ("#include <cuda.h>", {}), ("", {"libraries": ["cudart"]})],
)
def test_a_use_of_the_toolkit_without_a_cu_source_is_told_of_the_cuda_field(
    project, monkeypatch, code, fields
):
    for variable in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"):
        monkeypatch.delenv(variable, raising=False)
    project.write("a.cpp", f'{code}\nextern "C" int f() {{ return 4; }}')

    with pytest.raises(opkiln.BuildError, match='only with cuda="required"'):
        project.extension("host", ["a.cpp"], **fields).build()

    assert project.extension("host", ["a.cpp"], cuda="required", **fields).build().is_file()


def test_a_build_for_another_cpu_is_named_as_such(project):
    project.answer(3)
    native = LOAD_ANSWER.replace("framework", "cflags=['-march=native'], framework")
    levels = LOAD_ANSWER.replace("framework", "cpu_variants=['x86-64'], framework")
    elsewhere = "from opkiln._platform import cpu; cpu.identity = lambda: ['another']\n"

    project.run(elsewhere + native)
    assert "built on another CPU" in (said := project.fail(native, OPKILN_JIT=0)) and "'cpu_variants'" in said

    project.run(elsewhere + levels)
    assert project.run(levels, OPKILN_JIT=0) == "3"


def test_looking_at_the_operators_builds_nothing(project):
    project.answer()
    code = """
        import inspect, pydoc, rlcompleter
        ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes")
        probes = ("_ipython_canary_method_should_not_exist_", "_repr_html_", "_repr_mimebundle_", "__wrapped__")
        print(any(hasattr(ext.ops, name) for name in probes))
        inspect.getmembers(ext.ops), pydoc.render_doc(ext.ops), rlcompleter.Completer(globals()).complete("ext.ops.", 0)
        from rich.pretty import pretty_repr
        print(pretty_repr(ext.ops))
    """

    assert project.run(code) == "False\n<operators of 'answer': not loaded yet>"
    assert project.compiled() == []
