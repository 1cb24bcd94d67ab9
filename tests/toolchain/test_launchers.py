"""Compiles through distcc, on another host, and through sccache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from opkiln._base.settings import read_settings
from opkiln._builder.runner import compile_count
from tests.servers import Hosts, free_ports, is_listening, running
from tests.support import program, wait_until, write


@pytest.fixture(scope="module")
def open_folder():
    """The server drops root, and pytest's folders are private."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def distccd(open_folder):
    """Its `cc` and `c++` note where they ran, and then run `after.sh`."""
    folder = open_folder
    for name, real in (("cc", "gcc"), ("c++", "g++")):
        script = f'#!/bin/sh\n{program(real)} "$@" || exit\necho "$(readlink /proc/self/ns/net) $*" >> {folder}/log\n. {folder}/after.sh\n'
        write(folder / "bin" / name, script).chmod(0o755)
    for name in ("log", "after.sh"):
        write(folder / name, "").chmod(0o666)
    write(folder / "commands", f"{folder}/bin/cc\n{folder}/bin/c++\n")
    with Hosts(1) as hosts:
        address = hosts.addresses[0]
        argv = [
            program("distccd"),
            "--daemon",
            "--no-detach",
            "--log-stderr",
            "--jobs=8",
            "--listen",
            address,
            "--allow",
            hosts.gateway,
        ]
        variables = os.environ | {"DISTCC_CMDLIST": str(folder / "commands"), "TMPDIR": "/tmp"}
        with running([*hosts.on(0), *argv], folder / "server.log", env=variables):
            wait_until(lambda: is_listening(address, 3632))
            namespace = subprocess.check_output(
                [*hosts.on(0), "readlink", "/proc/self/ns/net"], text=True
            ).strip()
            assert namespace != os.readlink("/proc/self/ns/net")
            yield folder, address, namespace


@pytest.fixture
def compiled_there(project, distccd, monkeypatch):
    folder, address, namespace = distccd
    variables = {"OPKILN_LAUNCHER": "distcc", "DISTCC_HOSTS": f"{address}/6", "DISTCC_FALLBACK": "0"}
    for name, value in (variables | {"DISTCC_DIR": str(project.folder), "CC": "cc", "CXX": "c++"}).items():
        monkeypatch.setenv(name, value)
    (folder / "after.sh").write_text("")

    def count():
        lines = (folder / "log").read_text().splitlines()
        (folder / "log").write_text("")
        assert all(line.startswith(namespace) for line in lines)
        return len(lines)

    count()
    return count


def test_distcc_compiles_on_the_other_host_and_headers_are_still_tracked(project, compiled_there):
    project.answer(1)
    project.write(
        "more.cpp",
        '#include "value.h"\n#undef __GNUC__\nextern "C" int more() { int __GNUC__ = VALUE; return __GNUC__; }',
    )
    ext = project.extension("answer", ["answer.c", "more.cpp"])
    assert (ext.load().answer(), ext.ops.more(), compiled_there()) == (1, 1, 2)

    project.write("value.h", "#define VALUE 2")

    assert (ext.load().answer(), ext.ops.more(), compiled_there()) == (2, 2, 2)
    assert (ext.load().answer(), compiled_there()) == (2, 0)


def test_distccs_hosts_set_the_number_of_jobs_but_not_for_cuda(project, distccd, compiled_there, monkeypatch):
    monkeypatch.setattr("opkiln._platform.resources.cores", lambda: 2)
    arrived = distccd[0] / "arrived"
    write(arrived, "").chmod(0o666)
    # None of the five ends until all have begun.
    (distccd[0] / "after.sh").write_text(
        f"echo >> {arrived}; for i in $(seq 300); do [ $(wc -l < {arrived}) = 5 ] && exit; sleep 0.1; done; exit 1"
    )
    for index in range(5):
        project.write(f"f{index}.c", f"int f{index}(void) {{ return {index}; }}")

    assert project.extension("many", "f*.c").ops.f4() == 4
    assert compiled_there() == 5
    assert compile_count(read_settings(), 1, with_cuda=True) == 2


def test_an_object_from_another_compiler_is_not_used(project, distccd, compiled_there, caplog):
    version = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()
    other = "9" * (len(version) - 4) + ".9.9"
    (distccd[0] / "after.sh").write_text(
        f'for word; do case $word in *.o) sed -i "s/{version}/{other}/g" $word;; esac; done'
    )

    library = project.answer(3).build()

    assert compiled_there() == 1 and other.encode() not in library.read_bytes()
    assert "Install the same compiler on every host" in caplog.text


def test_a_slice_reaches_distccs_host_and_no_header_is_precompiled(
    project, compiled_there, capfd, monkeypatch
):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    monkeypatch.setenv("OPKILN_VERBOSE", "1")
    source = """
        #include <paddle/extension.h>
        extern "C" const char *name() { return "sliced"; }
    """
    project.extension(
        "sliced", project.write("a.cpp", source), framework="paddle", cflags=["-O0", "-g1"]
    ).build()

    said = capfd.readouterr().err
    assert compiled_there() == 1 and "/slicer " in said and " again" not in said
    assert not project.cached("orders/*")


def test_sccache_serves_an_empty_cache_and_sees_edited_and_shadowing_headers(project, monkeypatch):
    variables = {"SCCACHE_DIR": project.folder / "sccache", "SCCACHE_SERVER_PORT": free_ports(1)[0]}
    for name, value in (
        variables | {"OPKILN_LAUNCHER": program("sccache"), "CC": "gcc", "CXX": "g++"}
    ).items():
        monkeypatch.setenv(name, str(value))
    program("nvcc")
    project.write("late/value.h", "#define VALUE 1")
    project.write("a.cpp", '#include <value.h>\nextern "C" int answer() { return VALUE; }')
    project.write(
        "k.cu", '#include <value.h>\n__global__ void k() {}\nextern "C" int from_cuda() { return VALUE; }'
    )
    fields = {"include_dirs": ["early", "late"], "cuda_archs": "9.0"}
    plain, with_cuda = project.extension("a", "a.cpp", **fields), project.extension("k", "k.cu", **fields)
    try:
        assert (plain.load().answer(), with_cuda.load().from_cuda()) == (1, 1)
        shutil.rmtree(project.cache)
        assert plain.load().answer() == 1
        statistics = subprocess.check_output(["sccache", "--show-stats"], text=True)
        assert [
            line.split()[-1] for line in statistics.splitlines() if line.startswith("Cache hits (C/C++)")
        ] == ["1"]
        assert "Cache misses (CUDA" in statistics
        for value in (1, 2, 3):
            project.write("early/value.h", f"#define VALUE {value}")
            assert plain.load().answer() == value
        assert with_cuda.load().from_cuda() == 3
    finally:
        subprocess.run(["sccache", "--stop-server"], capture_output=True)
