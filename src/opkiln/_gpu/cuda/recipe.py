"""Reads the commands that nvcc would run for a source, from its --dryrun."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CICC_PATH", "NVVMIR_LIBRARY_DIR")
# With these nvcc does more than its listed commands, or their files are the user's to see.
_NEEDS_NVCC = re.compile(
    r"--?(keep|save-temps|time|dryrun|fdevice-time-trace|compile-as-tools-patch|threads-fail)"
)


class Device(NamedTuple):
    """The commands for one virtual architecture. None names its output."""

    preprocess: list[str]
    cicc: list[str]
    ptx: str
    assemblers: dict[str, list[str]]
    """By the file that each writes. They do not name their input either."""

    @property
    def number(self) -> str:
        return self.cicc[self.cicc.index("-arch") + 1].partition("_")[2]


class Recipe(NamedTuple):
    variables: dict[str, str]
    devices: list[Device]
    stub_device: int
    """The one whose launch stubs the host uses."""
    preprocess: list[str]
    cudafe: list[str]
    fatbinary: list[str]
    host: list[str]
    """The host compiler with its flags, but for the architectures, which its preprocessed input no longer asks for."""


def read_recipe(listing: str, argv: Sequence[str]) -> Recipe | None:
    """Returns None unless the commands are those of a usual compile, as CUDA 12 and 13 have them."""
    if any(map(_NEEDS_NVCC.match, argv)):
        return None
    lines = re.findall(r"(?m)^#\$ (.*)$", listing)
    settings = {match[1]: match[2] for line in lines if (match := re.match(r"(\w+)=(.*)", line))}
    try:
        commands = [
            shlex.split(line.replace("$CICC_PATH", settings["CICC_PATH"], 1))
            for line in lines
            if not re.match(r"\w+=|rm ", line)
        ]
        return _sorted_out(
            commands, {name: settings[name].strip() for name in _VARIABLES if name in settings}
        )
    except (ValueError, LookupError):
        return None


def _sorted_out(commands: Sequence[list[str]], variables: dict[str, str]) -> Recipe:
    by_tool: dict[str, list[list[str]]] = {}
    for command in commands:
        tool = os.path.basename(command[0])
        tool = (
            tool if tool in ("cicc", "ptxas", "cudafe++", "fatbinary") else "-E" if "-E" in command else "-c"
        )
        by_tool.setdefault(tool, []).append(command)
    (cudafe,), (fatbinary,), (host,) = by_tool["cudafe++"], by_tool["fatbinary"], by_tool["-c"]
    texts = {_output(command): command[:-2] for command in by_tool["-E"]}
    devices = [
        Device(texts.pop(cicc[-3]), without_files(cicc[:-3]), _output(cicc), {}) for cicc in by_tool["cicc"]
    ]
    for ptxas in by_tool.get("ptxas", ()):
        (device,) = (device for device in devices if device.ptx == ptxas[-3])
        device.assemblers[_output(ptxas)] = ptxas[:-3]
    preprocess = texts.pop(cudafe[-1])
    stubs = [os.path.basename(cicc[cicc.index("--stub_file_name") + 1]) for cicc in by_tool["cicc"]]
    is_unusual = any(
        re.search("lto|nvvm-ir|optix", word) for cicc in by_tool["cicc"] for word in cicc if word[0] == "-"
    )
    if texts or is_unusual or host[-3] != cudafe[cudafe.index("--gen_c_file_name") + 1]:
        raise ValueError
    at = host.index("-c")
    if host[at : at + 3] != ["-c", "-x", "c++"]:
        raise ValueError
    stub_device = stubs.index(cudafe[cudafe.index("--stub_file_name") + 1])
    return Recipe(
        variables,
        devices,
        stub_device,
        preprocess,
        without_files(cudafe[:-1]),
        fatbinary,
        [word for word in host[:at] + host[at + 3 : -3] if not word.startswith("-D__CUDA_ARCH")],
    )


def without_files(argv: Sequence[str]) -> list[str]:
    """Drops the options that name a front end's temporary files, which depend on the other architectures."""
    options = re.compile(r"--(gen_c|stub|include|module_id|gen_device)_file_name")
    return [
        word
        for before, word in zip(("", *argv), argv, strict=False)
        if not (options.fullmatch(word) or options.fullmatch(before) or word == "--gen_module_id_file")
    ]


def _output(command: Sequence[str]) -> str:
    if command[-2] != "-o":
        raise ValueError
    return command[-1]
