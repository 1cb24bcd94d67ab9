"""The key lists its fields one by one, so a new field must be placed here."""

from opkiln._base.settings import read_settings
from opkiln._spec.request import Audience, CMakeProject, Request, Style
from opkiln._target import Target

CHANGES = {
    "name": "other", "framework": "portable", "sources": ("other.c",), "include_dirs": ("include",),
    "defines": (("A", "1"),), "cflags": ("-g",), "cxxflags": ("-g",), "cudaflags": ("-g",), "ldflags": ("-g",),
    "libraries": ("m",), "library_dirs": ("lib",), "openmp": True, "cuda": "required", "cpu_variants": ("x86-64", "armv8-a"),
    "cmake": CMakeProject(".", "a"), "library": "a.so", "public_headers": ("value.h",), "inline": (("b.c", ""),),
    "family": "other", "opkiln_defaults": False, "c_as_cxx": True, "executable": True, "links_framework": False,
    "device_link_flags": ("-g",), "last_ldflags": ("-g",), "framework_cudaflags": (), "wheel": True,
    "platform": "linux_aarch64",
}  # fmt: skip
# These count through what they lead to: the files, the dependencies' digests, the record, the compiler or the level.
INDIRECT = {"root", "depends", "package", "cuda_archs", "gpu_compiler", "cpu_level", "style", "audience"}
INDIRECT |= {"recorded", "vendor"}  # the verdict, and the toolkit


def test_each_field_changes_the_key(project):
    plain = project.answer()._handle.request
    project.write("other.c", "")

    def changed(name, value):
        if name in Style._fields:
            return plain.with_style(**{name: value})
        return plain._replace(
            **{"audience": Audience(**{name: value})} if name in Audience._fields else {name: value}
        )

    keys = {
        Target(request, read_settings()).key for request in (plain, *map(changed, CHANGES, CHANGES.values()))
    }

    assert {*CHANGES, *INDIRECT} == {*Request._fields, *Style._fields, *Audience._fields}
    assert len(keys) == len(CHANGES) + 1
