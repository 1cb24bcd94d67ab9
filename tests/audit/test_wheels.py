"""The audit on real wheels."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from tests import corpus
from tests.audit.test_audit import audit
from tests.torch_builds import needs_cpu_build


@pytest.mark.parametrize("package", [pytest.param("torch", marks=needs_cpu_build), "jaxlib", "paddle"])
def test_the_libraries_of_an_installed_framework_raise_no_alarm(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    libraries = [path for path in folder.rglob("*.so*") if re.search(r"\.so(\.\d+)*$", path.name)]

    reports = [audit(path) for path in libraries]

    assert len(reports) > 10
    assert [finding for report in reports for finding in report["problems"] + report["warnings"]] == []


def test_an_installed_library_for_an_older_torch_is_explained_in_the_exception(project):
    site = corpus.installed(
        "torchtext-0.18.0",
        "torchtext==0.18.0",
        options=["--no-deps", "--only-binary=:all:", "--python-version=3.11"],
    )
    library = site / "torchtext" / "lib" / "libtorchtext.so"

    text = project.fail(f"opkiln.Extension('text', framework='torch', library='{library}').load()")
    found = {each["name"]: each for each in audit(library)["problems"]}

    assert "Present under the other libstdc++ ABI" in text
    assert "built for another version of torch 2." in text
    assert re.search(r"undefined symbol: (\w+)", text)[1] in [each["subject"] for each in found.values()]
    assert found["c10::DeviceTypeName(c10::DeviceType, bool)"]["verdict"] == "abi"
    assert found["torch::jit::parseSchemaOrName(std::string const&)"]["evidence"] == [
        "libtorch_cpu.so has torch::jit::parseSchemaOrName(std::__cxx11::string const&, bool)"
    ]
    assert {each["verdict"] for each in found.values()} <= {"abi", "signature", "removed", "hidden"}


@needs_cpu_build
def test_a_wheel_for_an_older_cuda_torch_gets_both_verdicts():
    def download(scratch):
        corpus.pip(
            "download",
            "--no-deps",
            "--only-binary=:all:",
            "--python-version=3.11",
            "-d",
            scratch / "wheel",
            "torchaudio==2.5.1",
        )
        return scratch / "wheel"

    report = audit(next(corpus.once("torchaudio-2.5.1-wheel", download).glob("*.whl")))

    core = [each for each in report["problems"] if each["user"] == "torchaudio/lib/libtorchaudio.so"]
    assert {each["verdict"] for each in core} >= {"cuda", "abi", "signature"}
    assert "undefined" not in {each["verdict"] for each in report["problems"]}


def test_an_executable_stack_is_found_and_opkiln_links_none(project, monkeypatch):
    from opkiln import _platform
    from opkiln._audit import library
    from opkiln._audit.environment import Environment

    source = project.write("bare.s", ".data\n.byte 0\n")
    stacked = source.with_suffix(".so")
    subprocess.run(["gcc", "-shared", "-Wl,-z,execstack", source, "-o", stacked], check=True)

    def verdicts(path, glibc):
        monkeypatch.setattr(_platform, "glibc", lambda: glibc)
        report = library.audit(str(path), Environment())
        return [[finding.verdict for finding in found] for found in (report.problems, report.warnings)]

    assert verdicts(stacked, "2.40") == [[], ["executable-stack"]]
    assert verdicts(stacked, "2.41") == [["executable-stack"], []]
    assert verdicts(project.extension("bare", ["bare.s"]).build(), "2.41") == [[], []]
    assert "-z,noexecstack" in project.command("audit", stacked).stdout
