"""NVIDIA's pip wheels in this environment. Nothing here starts a process."""

from __future__ import annotations

import os
import re
import sys

# Each of these must be there, and of one version. CCCL numbers its own.
_PARTS = {
    "nvidia_cuda_nvcc": "bin/ptxas",
    "nvidia_nvvm": "nvvm/bin/cicc",
    "nvidia_cuda_crt": "include/crt/host_config.h",
    "nvidia_cuda_runtime": "include/cuda_runtime.h",
}
_CCCL = {"nvidia_cuda_cccl": "include/nv/target"}
# CUDA 12 has these in folders of their own, and they must not be mixed with a toolkit's.
_OF_A_TOOLKIT = ("cuda_runtime", "cuda_nvcc", "cuda_cccl")


def defect_of(home: str) -> str | None:
    """Says what is wrong with the wheels that make up a toolkit, and how to mend it. None for another toolkit."""
    vendor = os.path.dirname(home)
    if os.path.basename(vendor) != "nvidia":
        return None
    installed = (
        re.fullmatch(r"(\w+)-(\d+\.\d+).*\.dist-info", name) for name in _listing(os.path.dirname(vendor))
    )
    versions = {match[1]: match[2] for match in installed if match and match[1] in _PARTS}
    if missing := [name for name, path in (_PARTS | _CCCL).items() if not os.path.exists(f"{home}/{path}")]:
        problem = f"lack {' and '.join(missing)}"
    elif len(set(versions.values())) > 1:
        problem = f"are of several versions ({', '.join(f'{name} {version}' for name, version in versions.items())})"
    else:
        return None
    # The framework has pinned the runtime, so the others follow that.
    version = versions.get("nvidia_cuda_runtime") or versions.get("nvidia_cuda_nvcc")
    return (
        f"NVIDIA's wheels in {home} {problem.replace('_', '-')}. "
        f"Mend them: pip install 'cuda-toolkit[nvcc,cccl]{f'=={version}.*' if version else ''}'"
    )


def folders(major: str, kind: str) -> list[str]:
    """Returns the "include" or "lib" folders of the wheels that go with a major version of CUDA."""
    found = []
    for site in dict.fromkeys(os.path.abspath(entry) for entry in sys.path if os.path.isabs(entry)):
        names = _listing(f"{site}/nvidia")
        majors = {name[2:] for name in names if re.fullmatch(r"cu\d+", name)}
        if major in majors | ({"12"} if "cuda_runtime" in names or not majors else set()):
            found += [
                f"{site}/nvidia/{name}/{kind}"
                for name in names
                if name.removeprefix("cu") not in majors - {major} and name not in _OF_A_TOOLKIT
            ]
    return list(filter(os.path.isdir, found))


def libraries(major: str) -> dict[str, str]:
    """Returns each library's path by the name that -l looks for, which the wheels lack."""
    found: dict[str, str] = {}
    for folder in folders(major, "lib"):
        for name in _listing(folder):
            if match := re.fullmatch(r"(lib[^.]+\.so)(\.[\d.]+)?", name):
                found.setdefault(match[1], f"{folder}/{name}")
    return found


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
