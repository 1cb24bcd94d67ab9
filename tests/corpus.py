"""Real packages, fetched from the package index when first needed and kept in `.corpus/`."""

import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tests.support import program

FOLDER = Path(__file__).resolve().parent.parent / ".corpus"
VERSIONS = {
    "torch-cluster": "1.6.3",
    "torchsort": "0.1.10",
    "torch-scatter": "2.1.2",
    "deepspeed": "0.20.3",
    "celerite2": "0.3.3",
}


def path_without_nvcc():
    """With nvcc in sight, these packages' setup.py asks for CUDA, which a CPU build of torch lacks."""
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    return os.pathsep.join(folder for folder in folders if not os.path.exists(f"{folder}/nvcc"))


def pip(*arguments):
    environment = os.environ | {"PATH": path_without_nvcc(), "FORCE_ONLY_CPU": "1"}
    for variable in ("CC", "CXX", "OPKILN_CACHE_DIR"):
        environment.pop(variable, None)
    done = subprocess.run(
        [sys.executable, "-m", "pip", *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def once(name, make):
    """`make(folder)` fills a folder that is then kept."""
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (FOLDER / name).exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                make(Path(scratch)).rename(FOLDER / name)
    return FOLDER / name


def sources(name, copy_to=None):
    def download(scratch):
        isolation = [] if name == "celerite2" else ["--no-build-isolation"]
        pip(
            "download",
            "--no-deps",
            "--no-binary",
            name,
            *isolation,
            "-d",
            scratch,
            f"{name}=={VERSIONS[name]}",
        )
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch / "unpacked", filter="data")
        return next((scratch / "unpacked").iterdir())

    kept = once(f"{name}-{VERSIONS[name]}", download)
    return shutil.copytree(kept, copy_to) if copy_to else kept


def cuda_extra():
    """opkiln's `cuda` extra, which has no version of its own."""
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    return project["optional-dependencies"]["cuda"]


def cuda_torch():
    """A folder for PYTHONPATH with a CUDA build of torch, and the wheels of nvcc that it chooses."""
    return installed("torch-cuda", "torch==2.14.1", *cuda_extra(), options=["--no-compile"])


def beside_cuda_torch(scratch, *folders):
    """An environment in which torch's builder and opkiln use the same nvcc, and have their caches in `scratch`."""
    wheels, toolkit = cuda_torch() / "nvidia/cu13", scratch / "toolkit"
    # The wheels lack the names that torch's builder links by.
    (toolkit / "lib64").mkdir(parents=True)
    (toolkit / "lib64/libcudart.so").symlink_to(wheels / "lib/libcudart.so.13")
    foreign = ("OPKILN_", "CC", "CXX", "CUDA", "CFLAGS", "CPPFLAGS", "LDFLAGS")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | {
        "PATH": f"{wheels}/bin:{path_without_nvcc()}",
        "PYTHONPATH": os.pathsep.join(map(str, (*folders, cuda_torch()))),
        "CUDA_HOME": str(wheels),
        "LIBRARY_PATH": str(toolkit / "lib64"),
        "TORCH_CUDA_ARCH_LIST": "8.0",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "TORCH_EXTENSIONS_DIR": f"{scratch}/torch",
        "OPKILN_CACHE_DIR": f"{scratch}/opkiln",
    }


def installed(name, *requirements, options=()):
    """A folder for PYTHONPATH."""

    def install(scratch):
        pip("install", "--target", scratch / "site", *options, *requirements)
        return scratch / "site"

    return once(name, install)


def conda(name, *packages, platform="linux-64"):
    """An environment from conda-forge."""

    def create(scratch):
        argv = [program("micromamba"), "create", "--yes", "--quiet", "--channel", "conda-forge"]
        # The solver cannot ask another machine for its C library.
        variables = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.36"}
        subprocess.run(
            [*argv, "--prefix", scratch / "env", "--platform", platform, *packages], env=variables, check=True
        )
        return scratch / "env"

    return once(name, create)
