import pickle
from pathlib import Path

import pytest

import opkiln
from opkiln._base.settings import read_settings
from tests.support import LOAD_ANSWER


def test_declaring_imports_no_framework_starts_no_process_and_writes_nothing(project):
    printed = project.run(
        """
        import sys
        events = []
        def watch(event, arguments):
            writes = event == "open" and arguments[1] not in ("r", "rb")
            if writes or event in ("subprocess.Popen", "os.fork", "os.mkdir", "os.putenv", "ctypes.dlopen"):
                events.append(event)
        sys.addaudithook(watch)
        ext = opkiln.Extension("fused", ["missing/*.cpp"], framework="torch")
        ext.on_load(print)
        repr(ext), repr(ext.ops), dir(ext.ops), hasattr(ext.ops, "__wrapped__"), ext.specialize("a", openmp=True)
        print(events, {"torch", "subprocess", "ctypes", "opkiln._target"} & set(sys.modules))
        """
    )

    assert printed == "[] set()"
    assert not project.cache.exists()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("my-op", {}, "'my-op' cannot name an extension"),
        ("op", {"framework": "pytorch"}, "Did you mean 'torch'"),
        ("op", {"framework": None}, "'framework' is missing"),
        ("op", {"include_dir": ["x"], "cflag": []}, r"(?s)'include_dirs'\?.*'cflags'\?"),
        ("op", {"cflags": "-O2 -g"}, r"a list such as \['-O2', '-g'\]"),
        ("op", {"cflags": [2]}, "'cflags' has an item that must be a non-empty string, not 2"),
        ("op", {"defines": ["A=1"]}, "'defines' must be a mapping"),
        ("op", {"defines": {"A B": 1}}, "not a macro's name"),
        ("op", {"defines": {"A": [1]}}, "must give A a number"),
        ("op", {"cflags": ["-O2 -g"]}, "several arguments in one: write '-O2', '-g'"),
        ("op", {"libraries": ["-lm"]}, "a bare name such as 'm'"),
        ("op", {"openmp": "yes"}, "true or false"),
        ("op", {"sources": []}, "nothing to build"),
        ("op", {"sources": ["a.h"]}, "headers are found without a list"),
        ("op", {"library": "a.so"}, "exclude each other"),
        ("op", {"sources": [], "library": "a.so", "cflags": ["-g"]}, "'cflags' has no effect"),
        ("op", {"sources": [], "cmake": {"source": "."}}, "Did you mean 'source_dir'"),
        ("op", {"sources": [], "cmake": {"source_dir": "."}}, "needs 'target'"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(name, fields, message):
    with pytest.raises(opkiln.DeclarationError, match=message):
        opkiln.Extension(name, **{"sources": ["a.c"], "framework": "ctypes", **fields})


def test_a_declaration_is_an_immutable_value():
    flags = ["-g"]
    extension = opkiln.Extension("op", Path("a.c"), framework="ctypes", cflags=flags)
    flags.append("-O0")

    assert extension == opkiln.Extension("op", ["a.c"], framework="ctypes", cflags=("-g",))
    assert pickle.loads(pickle.dumps(extension)) == extension
    assert extension != opkiln.Extension("op", ["a.c"], framework="ctypes")
    with pytest.raises(AttributeError, match="cannot be changed"):
        extension.name = "other"


def test_paths_start_at_the_declaring_file_whatever_the_working_directory(project):
    project.answer(3)
    script = project.write("main.py", f"import opkiln, os\nos.chdir('/')\n{LOAD_ANSWER}")

    assert project.run(f"import runpy; runpy.run_path({str(script)!r})", cwd=project.folder) == "3"


def test_every_error_is_a_runtime_error():
    for error in (opkiln.DeclarationError, opkiln.UnavailableError, opkiln.BuildError, opkiln.LoadError):
        assert issubclass(error, opkiln.OpkilnError) and issubclass(error, RuntimeError)


@pytest.mark.parametrize(
    ("text", "size"), [("500M", 500 * 2**20), ("1.5 GiB", 3 * 2**29), ("2gb", 2**31), ("10", 10)]
)
def test_sizes_are_read_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", text)

    assert read_settings().cache_size == size


@pytest.mark.parametrize(
    ("variable", "text"),
    [("OPKILN_JOBS", "0"), ("OPKILN_JIT", "maybe"), ("OPKILN_CACHE_SIZE", "big"), ("CFLAGS", "-DA='b")],
)
def test_a_wrong_setting_is_named(project, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)

    with pytest.raises(opkiln.DeclarationError, match=f"{variable} is .*{text}"):
        project.answer().load()


def test_the_cache_goes_into_a_subfolder_of_torchs(project):
    project.answer()

    project.run(LOAD_ANSWER, OPKILN_CACHE_DIR=None, TORCH_EXTENSIONS_DIR=project.folder / "torch")

    assert [path.name for path in (project.folder / "torch").iterdir()] == ["opkiln"]
