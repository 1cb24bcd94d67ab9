"""Wheels for other platforms. zig needs minutes for its first C++ or Windows library, so those are in tests/platforms."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln import _platform
from opkiln._platform.binary import BinaryError
from tests.installers import build
from tests.packaging.test_wheels import USE, declare, shipped, unpack
from tests.support import program

MACOS = "macosx_11_0_arm64"


def library_in(project, wheel):
    (path,) = unpack(project, wheel).glob("mypkg/opkiln.prebuilt/*/*/fused.*")
    return path


@pytest.mark.parametrize(
    ("target", "tag", "kind"),
    [
        ("linux_x86_64", "manylinux_2_28_x86_64", "elf64-x86-64"),
        ("linux_aarch64", "manylinux_2_28_aarch64", "elf64-littleaarch64"),
        (MACOS, MACOS, "Mach-O arm64"),
    ],
)
def test_a_wheel_has_its_platforms_tag_and_library_and_the_same_bytes_from_anywhere(
    project, target, tag, kind
):
    declare(project)
    copy = shutil.copytree(project.root, project.folder / "another place")

    wheel, said = build(project, OPKILN_TARGET=target)

    assert wheel and wheel.name == f"mypkg-1.0-py3-none-{tag}.whl", said
    assert (
        wheel.read_bytes()
        == build(project, root=copy, OPKILN_TARGET=target, OPKILN_CACHE_DIR=copy / "c")[0].read_bytes()
    )
    assert kind in subprocess.check_output(
        [program("llvm-readobj-22"), library_in(project, wheel)], text=True
    )


def test_one_cache_serves_every_platform(project):
    declare(project)
    machines = {"linux_aarch64": "aarch64", MACOS: "macos-aarch64", "linux_x86_64": "x86_64"}

    for target, machine in [*machines.items()] * 2:
        with zipfile.ZipFile(build(project, OPKILN_TARGET=target)[0]) as archive:
            (label,) = (name for name in archive.namelist() if name.endswith("prebuilt.json"))
            assert json.loads(archive.read(label))["record"]["machine"] == machine
    assert len(project.cached("libraries/*")) == 3
    assert project.run(USE, PYTHONPATH="src") == "1 build"


def test_an_edit_reaches_the_next_wheel(project):
    declare(project)
    for value in (1, 2):
        project.write("src/mypkg/csrc/value.h", f"#define VALUE {value}")
        wheel = build(project, OPKILN_TARGET="linux_x86_64")[0]
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(project.folder / f"site{value}")
        assert project.run(USE, cwd=project.folder / f"site{value}", OPKILN_JIT=0) == f"{value} prebuilt"


def test_another_machines_library_is_never_loaded(project):
    declare(project)
    site = unpack(project, build(project, OPKILN_TARGET=MACOS)[0])

    assert "macos-aarch64" in project.fail(USE, cwd=site, OPKILN_JIT=0)
    assert project.run(USE, cwd=site) == "1 build"


@pytest.mark.parametrize(
    ("target", "toml", "said"),
    [
        ("win-amd64", "", "win_amd64"),
        (MACOS, "openmp = true", f"has 'openmp', with which it cannot be built for {MACOS}"),
        (MACOS, "cuda = 'required'", "With cuda='optional' it gets its CPU kernels"),
        (MACOS, "cflags = ['-Dreturn=@']", "a.c:2"),
        ("linux_x86_64", "cflags = ['-march=native']", "a flag for this machine's own CPU"),
        (MACOS, "libraries = ['absent']", "absent"),
    ],
)
def test_what_cannot_be_built_fails_the_wheel(project, target, toml, said):
    declare(project, toml)

    wheel, error = build(project, OPKILN_TARGET=target)

    assert not wheel and said in error


def test_optional_gpu_code_and_other_frameworks_are_left_out(project):
    declare(project, "cuda = 'optional'\n[extensions.other]\nframework = 'torch'\nsources = ['csrc/a.c']")

    wheel, said = build(project, OPKILN_TARGET=MACOS)

    assert shipped(wheel) == ["fused"] and f"other is not prebuilt for {MACOS}" in said


def damage_is_reported(path):
    """Whatever byte is wrong, the file is read or refused."""
    whole, copy = path.read_bytes(), path.with_suffix(".damaged")

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.integers(4, min(len(whole), 2000) - 1), st.integers(0, 255))
    def check(at, byte):
        copy.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            assert _platform.read_library(str(copy)).machine.startswith(("macos", "windows"))
        except BinaryError as error:
            assert str(error).startswith("is ")

    check()
    copy.write_bytes(whole)
    os.truncate(copy, len(whole) - 1)
    with pytest.raises(BinaryError, match="truncated"):
        _platform.read_library(str(copy))


def test_a_library_of_macos_is_read_as_llvm_reads_it(project):
    declare(
        project,
        source="int data = 1; static int own(void) { return data; } int answer(void) { return own(); }",
    )
    path = library_in(project, build(project, OPKILN_TARGET=MACOS)[0])

    library = _platform.read_library(str(path))

    by_llvm = subprocess.check_output([program("llvm-nm-22"), "-gU", path], text=True).splitlines()
    found = {f"{'T' if symbol.function else 'D'} _{symbol.name}" for symbol in library.dynamic_symbols()}
    assert {"T _answer", "D _data"} <= found & {line.partition(" ")[2] for line in by_llvm}
    assert library.needed() == ["/usr/lib/libSystem.B.dylib"]
    damage_is_reported(path)
