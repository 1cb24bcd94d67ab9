"""`opkiln run --record`, and `opkiln build` of its file."""

import json
import shutil

import pytest

from tests.gpu.test_cuda import KERNEL, machine, nvcc  # noqa: F401
from tests.support import python_module

SERVER = """
    import multiprocessing, subprocess, sys
    import opkiln

    core = opkiln.Extension("core", ["core.c"], framework="ctypes")
    ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes", depends=[core], cpu_variants=["x86-64", "x86-64-v2"])
    unused = opkiln.Extension("unused", ["core.c"], framework="ctypes")

    def work(size):
        return ext.specialize(f"d{size}", defines={"SIZE": size}).ops.answer()

    if sys.argv[1:] == ["child"]:
        print(opkiln.load_inline("text", 'extern "C" int text() { return 5; } // ü\\n', framework="ctypes").text())
    elif __name__ == "__main__":
        with multiprocessing.Pool(2) as pool:
            print(pool.map(work, [1, 2, 1, 2], 1), flush=True)
        subprocess.run([sys.executable, __file__, "child"], check=True)
"""


@pytest.fixture
def server(project):
    project.write("core.c", "int core(void) { return 10; }")
    project.write("answer.c", "int core(void);\nint answer(void) { return core() + SIZE; }")
    project.write("server.py", SERVER)


def record(project, script="server.py", **variables):
    done = project.command("run", "--record", "used.jsonl", script, **variables)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(project.cache)
    project.compiled()
    return done.stdout


def test_what_a_run_and_its_children_used_is_built_elsewhere_and_then_needs_no_compile(project, server):
    printed = record(project, TOKEN="hunter2", CPPFLAGS="-DKEY=hunter3")
    text = (project.root / "used.jsonl").read_text()
    assert printed == "[11, 12, 11, 12]\n5\n" and "hunter" not in text and len(text.splitlines()) == 5
    moved = project.root.rename(project.folder / "moved")

    done = project.command("build", "used.jsonl", "--json", cwd=moved, CPPFLAGS="-DKEY=hunter3")

    assert sorted(each["name"] for each in json.loads(done.stdout)["extensions"]) == [
        "answer_d1",
        "answer_d2",
        "core",
        "text",
    ]
    assert (
        project.compiled() == ["answer.c", "answer.c", "core.c", "main.cpp"] and "warning" not in done.stderr
    )
    assert (
        project.command("run", "server.py", cwd=moved, OPKILN_JIT=0, CPPFLAGS="-DKEY=hunter3").stdout
        == printed
    )
    assert (
        "the recorded run had another CPPFLAGS"
        in project.command("build", "used.jsonl", "core", cwd=moved).stderr
    )


def test_a_second_run_adds_only_what_is_new(project, server):
    record(project)
    before = (project.root / "used.jsonl").read_text()
    project.write("server.py", SERVER.replace("[1, 2, 1, 2]", "[1, 3]"))

    record(project)

    added = (project.root / "used.jsonl").read_text().removeprefix(before)
    assert len(added.splitlines()) == 1 and "answer_d3" in added


def test_torchs_loader_is_recorded_too(project):
    project.write("a.cpp", python_module("a", 1))
    project.write(
        "server.py",
        f"""
        from torch.utils.cpp_extension import load, load_inline
        print(load("a", ["a.cpp"], ["-O1 -I."]).answer(), load_inline("b", {python_module("b", 2)!r}, no_implicit_headers=True).answer())
        """,
    )
    assert record(project) == "1 2\n"

    assert project.command("build", "used.jsonl", cwd=project.root).returncode == 0

    assert project.compiled() == ["a.cpp", "main.cpp"]
    assert project.command("run", "server.py", OPKILN_JIT=0).stdout == "1 2\n"


def test_a_machine_without_a_gpu_builds_for_the_recorded_ones(project, machine, nvcc):  # noqa: F811
    project.write("k.cu", KERNEL), project.write("value.h", "#define VALUE 1")
    project.write(
        "server.py",
        "import opkiln\nprint(opkiln.load('k', ['k.cu'], framework='ctypes', cuda='optional').on_device())",
    )
    project.environment |= {"CXX": "g++", "CUDACXX": nvcc, "TORCH_CUDA_ARCH_LIST": None}
    record(project, **machine(89))

    assert project.command("build", "used.jsonl").returncode == 0

    (stored,) = project.cached("libraries/*/record.json")
    assert json.loads(stored.read_text())["cuda"]["codes"] == ["sm_89"]
    assert project.command("run", "server.py", OPKILN_JIT=0, **machine(89)).stdout == "1\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--record"], "needs a file to write"),
        (["--record", "server.py"], "needs a file to write, and then a script"),
        (["--record", "-m", "server"], "needs a file to write"),
        (["--record", "server.py", "server.py"], "is not a recording"),
        (["--record=no/such/folder", "server.py"], "cannot record to"),
    ],
)
def test_a_wrong_file_is_refused_and_left_as_it_is(project, server, words, said):
    before = (project.root / "server.py").read_text()

    done = project.command("run", *words)

    assert done.returncode == 1 and said in done.stderr and (project.root / "server.py").read_text() == before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"opkiln recording": 2}\n', "needs a newer opkiln"),
        ('{"opkiln recording": 1}\n', "has used no extension"),
        ('{"opkiln recording": 1}\n\n{"extensions": [{"na', "line 3 of used.jsonl is damaged"),
        ('{"opkiln recording": 1}\n' + "[" * 10**5, "line 2 of used.jsonl is damaged"),
        (
            '{"opkiln recording": 1}\n{"folders": {}, "extensions": [{"name": 1, "root": "/", "framework": "jax", "style": {}}]}',
            "is damaged",
        ),
    ],
    ids=range(5),
)
def test_a_damaged_recording_is_refused_with_its_line(project, text, said):
    project.write("used.jsonl", text)

    done = project.command("build", "used.jsonl")

    assert done.returncode == 1 and said in done.stderr
