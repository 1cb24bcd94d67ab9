"""The right binary for each CPU, tried under an emulator of older ones."""

import platform
import sys

import pytest

import opkiln
from opkiln._platform import cpu
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import shipped, unpack
from tests.support import REPOSITORY, finish, output_of, program

LEVEL = """
    int level(void) {
    #if __AVX512F__
      return 4;
    #elif __AVX2__
      __asm__("vpaddd %ymm0, %ymm0, %ymm0");
      return 3;
    #elif __SSE4_2__
      return 2;
    #endif
      return 1;
    }
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")


def emulating(model):
    return [program("qemu-x86_64"), "-cpu", model]


@on_x86
def test_a_wheel_has_every_level_and_each_cpu_gets_its_best(project):
    project.write("pyproject.toml", PYPROJECT)
    project.write("mypkg/__init__.py", "")
    project.write("mypkg/a.c", LEVEL)
    levels = ["x86-64-v4", "x86-64-v2", "x86-64-v3", "armv8.2-a+sve"]
    project.write(
        "mypkg/opkiln.toml",
        f"[extensions.levels]\nframework = 'ctypes'\nsources = ['a.c']\ncpu_variants = {levels}",
    )
    wheel = build(project, OPKILN_PREBUILD="all")[0]
    assert shipped(wheel) == ["levels"] * 3
    site = unpack(project, wheel)
    code = "print(opkiln.Extension.from_package('mypkg', 'levels').ops.level())"

    assert [
        project.run(code, cwd=site, prefix=emulating(model), OPKILN_JIT=0) for model in ("Nehalem", "Haswell")
    ] == ["2", "3"]

    assert "needs a CPU of level x86-64-v2 or higher" in project.fail(
        code, cwd=site, prefix=emulating("core2duo")
    )


@on_x86
def test_a_shared_cache_compiles_only_each_machines_own_level(project):
    project.write("a.c", LEVEL)
    code = "print(opkiln.load('a', ['a.c'], framework='ctypes', cpu_variants=['x86-64', 'x86-64-v2', 'x86-64-v3']).level())"

    for model, level, compiles in (("Haswell", "3", 1), ("core2duo", "1", 1), ("Skylake-Client", "3", 0)):
        assert (project.run(code, prefix=emulating(model)), len(project.compiled())) == (level, compiles)


@on_x86
@pytest.mark.parametrize("flag", ["-march=native", "-mavx512f", "-mavx2"])
def test_a_shared_cache_never_gives_an_illegal_instruction(project, flag):
    project.write("a.c", LEVEL)
    extension = f"opkiln.Extension('a', ['a.c'], framework='ctypes', cflags=['{flag}'])"
    project.run(f"{extension}.build()")

    done = finish(
        project.start(
            f"print({extension}.status().available); {extension}.ops.level()", prefix=emulating("Nehalem")
        )
    )

    # The compiler is not emulated, so even a new build with -march=native is for the real CPU.
    assert done.returncode == 1 and "which this CPU lacks" in done.stderr
    assert flag == "-march=native" or done.stdout == "False\n"


@pytest.mark.parametrize(("features", "flag"), [({"crc32"}, "armv8-a"), (set(cpu._ARM), "armv8.2-a+sve")])
def test_aarch64_takes_sve_only_where_the_cpu_has_it(project, monkeypatch, features, flag):
    monkeypatch.setattr("opkiln._platform.machine", lambda: "aarch64")
    monkeypatch.setattr(cpu, "features", lambda: frozenset(features))
    project.wrapper("cc", "sh -c 'echo \"$*: error: asked\" >&2; exit 1' sh")

    with pytest.raises(opkiln.BuildError) as caught:
        project.answer(cpu_variants=["x86-64-v3", "armv8.2-a+sve", "armv8-a"]).build()

    assert f"-march={flag} " in str(caught.value)


def test_the_levels_ask_for_just_what_the_compiler_uses():
    import subprocess

    from opkiln._spec.architectures import CPU_LEVELS
    from tests.support import clang

    for level, (machine, features) in CPU_LEVELS.items():
        argv = [
            clang("clang"),
            f"--target={machine}-linux-gnu",
            f"-march={level}",
            "-E",
            "-dM",
            "-x",
            "c",
            "/dev/null",
        ]
        macros = [line.split()[1] for line in subprocess.check_output(argv, text=True).splitlines()]
        assert set(features) <= set(cpu.features_in(macros)), level
        assert level == "armv9-a" or set(features) == set(cpu.features_in(macros)), level


def test_the_example_runs(project):
    example = REPOSITORY / "examples/cpu_levels/polynomial.py"

    assert output_of(project.spawn([sys.executable, example])) == "[1.0, 17.0, 131071.0]"
