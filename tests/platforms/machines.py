"""Pythons of other machines, from conda-forge and the package index, and how to start them here."""

import os
import subprocess

from tests import corpus
from tests.support import program

_FOREIGN = ["--only-binary=:all:", "--no-compile", "--no-warn-conflicts"]
# pip would resolve torch's and JAX's own lists for this machine, where they hold CUDA.
_OF_TORCH = ["filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"]
_WINDOWS_OWN = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,vcomp140,concrt140"


def _frameworks(name, torch, options):
    options = [*_FOREIGN, *options]
    return [
        corpus.installed(f"{name}-torch", torch, options=[*options, "--no-deps"]),
        corpus.installed(f"{name}-others", "jax==0.10.2", "psutil", *_OF_TORCH, options=options),
    ]


def windows():
    """Returns the command of a Windows Python, its variables, and the folders with NumPy, torch and JAX."""
    home = corpus.conda("python-windows", "python=3.11", platform="win-64")
    folders = _frameworks("windows", "torch==2.13.0", ["--platform", "win_amd64", "--python-version", "3.11"])
    variables = {
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": f"{_WINDOWS_OWN}=n,b;mscoree,mshtml=",
        "KMP_AFFINITY": "disabled",
    }

    def boot(scratch):
        environment = os.environ | variables | {"WINEPREFIX": str(scratch / "prefix")}
        subprocess.run([program("wine"), "winecfg", "-v", "win10"], env=environment, check=True)
        subprocess.run([program("wineserver"), "--wait"], env=environment, check=True)
        return scratch / "prefix"

    variables |= {"WINEPREFIX": corpus.once("wine", boot), "WINEPATH": f"Z:{home}/Library/bin"}
    return [program("wine"), home / "python.exe"], variables, folders


def aarch64():
    """The same for aarch64 Linux, under qemu."""
    home = corpus.conda("python-aarch64", "python=3.13", platform="linux-aarch64")
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
    folders = _frameworks("aarch64", "torch==2.10.0", [*platforms, "--python-version", "3.13"])
    variables = {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu", "OPENBLAS_CORETYPE": None}
    variables |= {"CC": program("aarch64-linux-gnu-gcc"), "CXX": program("aarch64-linux-gnu-g++")}
    return [program("qemu-aarch64"), home / "bin/python3"], variables, folders


def free_threaded():
    """The same for Python 3.14 without the GIL. Its torch would be a CUDA build of 6 GB."""
    home = corpus.conda("python-free-threaded", "python-freethreading=3.14")
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "2014", "2010")]
    options = [*_FOREIGN, *platforms, "--python-version", "3.14", "--abi", "cp314t"]
    return (
        [home / "bin/python3"],
        {},
        [corpus.installed("free-threaded", "jax==0.10.2", "psutil", options=options)],
    )
