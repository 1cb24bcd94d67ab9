"""The structure of a wheel for Apple silicon. Only the GitHub workflow can run it."""

import hashlib
import re
import struct
import subprocess

import pytest

from tests.platforms.guest import wheel_for
from tests.support import program

pytestmark = pytest.mark.platforms


def test_a_portable_library_is_as_macos_wants_it(project):
    wheel, site = wheel_for(project, "macosx_11_0_arm64")
    (path,) = site.glob("*/opkiln.prebuilt/norm/*/norm.dylib")

    def shown(*options):
        return subprocess.check_output([program("llvm-objdump-22"), "--macho", *options, path], text=True)

    commands, binds = shown("--private-headers"), shown("--bind", "--lazy-bind")
    assert wheel.name == "everywhere-1.0-py3-none-macosx_11_0_arm64.whl"
    assert re.search(r"ARM64 .* DYLIB", commands) and "minos 11.0" in commands
    assert re.findall(r"(?m)^\t(\S+)", shown("--dylibs-used")) == [
        "@rpath/norm.dylib",
        "/usr/lib/libSystem.B.dylib",
    ]
    assert "_opkiln_operators_v2" in shown("--exports-trie")
    assert "libSystem" in binds and "flat-namespace" not in binds
    assert "__unwind_info" in commands and re.search("__mod_init_func|__init_offsets", commands)
    require_signed(
        path.read_bytes(), int(re.search(r"LC_CODE_SIGNATURE\s+cmdsize 16\s+dataoff (\d+)", commands)[1])
    )


def require_signed(data, start):
    """Apple silicon kills a process that maps a page whose hash is not that in the signature."""
    directory = start + struct.unpack_from(">I", data, start + 16)[0]
    magic, hashes, count, limit, page = struct.unpack_from(">I12xI8xII3xB", data, directory)
    pages = [data[at : min(at + 2**page, limit)] for at in range(0, limit, 2**page)]

    assert (magic, limit, count) == (0xFADE0C02, start, len(pages))
    assert data[directory + hashes :].startswith(b"".join(hashlib.sha256(page).digest() for page in pages))
