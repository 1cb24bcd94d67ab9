"""What libraries hold, in a form by which two builds can be compared."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests import corpus


def cuobjdump():
    wheels = corpus.installed("cuobjdump", "nvidia-cuda-cuobjdump", options=["--no-deps"])
    return wheels / "nvidia/cu13/bin/cuobjdump"


def exported_symbols(path):
    """Leaves out inline functions and templates, which a compiler emits or not as it has inlined them."""
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", path], text=True)
    return set(re.findall(r"(?m)^\w+ ([^WVu] .*)", listing))


def device_code(path):
    argv = ["objcopy", "-O", "binary", "--only-section=.nv_fatbin", path, "/dev/stdout"]
    return subprocess.check_output(argv)


def kernels(path):
    """Yields the name of each function for a GPU, with a digest of its machine code."""
    with tempfile.TemporaryDirectory() as folder:
        if device_code(path):
            subprocess.run([cuobjdump(), "-xelf", "all", path], cwd=folder, check=True, capture_output=True)
        for cubin in Path(folder).iterdir():
            with ELFFile.load_from_path(cubin) as elf:
                for section in (each for each in elf.iter_sections() if each.name.startswith(".text.")):
                    # nvcc names an anonymous namespace after the source's path.
                    name = re.sub(r"_[0-9a-f]{8}|\d", "", section.name.removeprefix(".text."))
                    yield f"kernel {name} {hashlib.sha256(section.data()).hexdigest()[:16]}"


def contents_of(paths):
    return {line for path in paths for line in (*exported_symbols(path), *kernels(path))}
