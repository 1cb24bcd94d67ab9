"""The platforms that OPKILN_TARGET builds wheels for, and how zig is asked to compile for each."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Sequence

from opkiln._base.namedtuple import NamedTuple
from opkiln._formats import version_numbers
from opkiln._platform import find_program, linker

DISTRIBUTION = "ziglang>=0.15"
_GLIBC = "2.28"
_OF_GLIBC = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv)\.so\.\d|ld-linux.*")
# zig would define NDEBUG when it optimises, and trap on undefined behaviour when it does not.
_AS_OTHER_COMPILERS = ("-UNDEBUG", "-fno-sanitize=undefined", "-g0")
_ARM_LEVELS = {
    "armv8-a": "generic",
    "armv8.2-a": "generic+v8_2a",
    "armv8.2-a+sve": "generic+v8_2a+sve",
    "armv9-a": "generic+v9a+sve2",
}


class Platform(NamedTuple):
    tag: str
    machine: str
    triple: str
    suffix: str

    def is_linux(self) -> bool:
        return self.tag.startswith("linux")

    def arguments(self, language: str) -> tuple[str, ...]:
        return ("cc" if language == "c" else "c++", f"--target={self.triple}", *_AS_OTHER_COMPILERS)

    def compile_flags(self, framework: str) -> list[str]:
        """Returns the flags that make a source mean on Windows what it does on Linux."""
        if not self.tag.startswith("win"):
            return []
        # One function with this mark would hide all that lack it.
        exports = ['-Ddllexport=visibility("default")'] if framework == "ctypes" else []
        return ["-D_USE_MATH_DEFINES=", *exports]

    def level_flag(self, level: str) -> str:
        return f"-mcpu={_ARM_LEVELS.get(level) or level.replace('-', '_')}"

    def library_flags(self, name: str) -> list[str]:
        # The -O chooses zig's optimised C++ runtime, and -s keeps this machine's paths out.
        flags = ["-O2", "-s"]
        if self.is_linux():
            return [*flags, *linker().library_flags(name), "-Wl,--no-undefined"]
        if self.tag.startswith("macosx"):
            return [*flags, f"-Wl,-install_name,@rpath/{name}{self.suffix}"]
        return flags

    def file_names(self, library: str) -> list[str]:
        """Returns the files that the value of a -l may stand for."""
        if library.startswith(":"):
            return [library[1:]]
        return [start + library + end for start in ("lib", "") for end in (self.suffix, ".a", ".lib", ".tbd")]

    def wheel_tag(self, needed: Sequence[str], glibc: tuple[int, ...]) -> str:
        """Returns the tag of a wheel whose libraries need these others, and this version of glibc."""
        is_manylinux = (
            self.is_linux() and all(map(_OF_GLIBC.fullmatch, needed)) and glibc <= version_numbers(_GLIBC)
        )
        return (
            self.tag.replace("linux", f"manylinux_{_GLIBC.replace('.', '_')}") if is_manylinux else self.tag
        )


PLATFORMS = {
    platform.tag: platform
    for platform in (
        Platform("linux_x86_64", "x86_64", f"x86_64-linux-gnu.{_GLIBC}", ".so"),
        Platform("linux_aarch64", "aarch64", f"aarch64-linux-gnu.{_GLIBC}", ".so"),
        Platform("win_amd64", "windows-x86_64", "x86_64-windows-gnu", ".dll"),
        Platform("macosx_11_0_arm64", "macos-aarch64", "aarch64-macos.11.0", ".dylib"),
    )
}


def find_zig() -> str | None:
    spec = importlib.util.find_spec("ziglang")
    in_wheel = spec and spec.origin and find_program(f"{os.path.dirname(spec.origin)}/zig")
    return in_wheel or find_program("zig")
