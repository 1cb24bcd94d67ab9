"""What is pickled and keyed. The released code and today's both run this."""

import opkiln

ROOT = "/project"


def hook(ops):
    print("hooked")


def shape(x, k, by, negate):
    return (x,)


def extensions(root=ROOT):
    """Between them they set every field."""
    core = opkiln.Extension("core", ["core.c"], framework="ctypes", root=root, public_headers=["core.h"])
    full = opkiln.Extension(
        "full",
        ["answer.c"],
        framework="ctypes",
        root=root,
        include_dirs=["include"],
        defines={"EXTRA": 2, "BARE": None},
        cflags=["-O2", "-I", "more"],
        cxxflags=["-std=c++17"],
        cudaflags=["-lineinfo"],
        ldflags=["-Wl,-z,now"],
        libraries=["m"],
        library_dirs=["/usr/lib"],
        openmp=True,
        cuda="off",
        cuda_archs="8.0 9.0+PTX",
        cpu_variants=["x86-64"],
        depends=[core],
    )
    full.on_load(hook)
    arrays = opkiln.Extension("arrays", ["arrays.cpp"], framework="portable", root=root)
    arrays.shape("spread")(shape)
    return {
        "core": core,
        "full": full,
        "sibling": core.specialize("wide", defines={"BASE": 1}),
        "cmake": opkiln.Extension(
            "made", framework="ctypes", root=root, cmake={"target": "made", "options": {"FAST": True}}
        ),
        "library": opkiln.Extension("elsewhere", library="libcore.so", framework="torch", root=root),
        "arrays": arrays,
    }
