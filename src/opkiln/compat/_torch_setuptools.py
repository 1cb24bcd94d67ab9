"""torch's setuptools classes. What they build needs nothing of opkiln at run time."""

from __future__ import annotations

import copy
import os
import re
import shutil
from collections.abc import Sequence
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from opkiln._build.runner import SharedSlots, compile_count
from opkiln._errors import OpkilnError
from opkiln._frameworks import find_framework
from opkiln._host import find_program, python
from opkiln._resolve import resolve
from opkiln._settings import Settings, read_settings
from opkiln._spec.request import LANGUAGES, Request
from opkiln.compat._torch_jit import with_cuda_variables

_OLDEST_LIMITED_API = "0x030A0000"  # torch's own choice: the oldest Python that it supports
_CUDA_LIBRARIES = ("cudart", "c10_cuda", "torch_cuda")


def CppExtension(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> setuptools.Extension:
    """A setuptools.Extension with torch's folders and libraries."""
    torch = find_framework("torch")
    libraries = ["c10", "torch", "torch_cpu", *([] if kwargs.get("py_limited_api") else ["torch_python"])]
    additions = {
        "include_dirs": torch.include_dirs(),
        "library_dirs": torch.library_dirs(),
        "libraries": libraries,
    }
    kwargs |= {key: [*(kwargs.get(key) or ()), *values] for key, values in additions.items()}
    kwargs["language"] = "c++"
    return setuptools.Extension(name, sources, *args, **kwargs)


def CUDAExtension(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> setuptools.Extension:
    """The same with CUDA. The toolkit is looked for when it is built, so metadata needs none."""
    libraries = kwargs.pop("dlink_libraries", None) or []
    wants_device_link = kwargs.pop("dlink", False) or libraries
    extension = CppExtension(name, sources, *args, **kwargs)
    extension.libraries += _CUDA_LIBRARIES
    if wants_device_link:
        flags = _by_compiler(extension)
        linking = [
            *(f"-L{folder}" for folder in extension.library_dirs),
            *(f"-l{name}" for name in libraries),
        ]
        vars(extension)["extra_compile_args"] = flags | {
            "nvcc_dlink": [*flags["nvcc_dlink"], "-dlink", *linking]
        }
    return extension


class BuildExtension(build_ext):
    """Builds through opkiln's cache, with the flags that setuptools and torch would use."""

    def __init__(
        self, *args: Any, no_python_abi_suffix: bool = False, use_ninja: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.no_python_abi_suffix, self.use_ninja = no_python_abi_suffix, use_ninja
        self._settings: Settings | None = None

    @classmethod
    def with_options(cls, **options: Any) -> type[BuildExtension]:
        def initialise(self: BuildExtension, *args: Any, **kwargs: Any) -> None:
            cls.__init__(self, *args, **(kwargs | options))

        return type(cls.__name__, (cls,), {"__init__": initialise})

    def get_ext_filename(self, fullname: str) -> str:
        folder, name = os.path.split(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]
        return os.path.join(folder, f"{name.partition('.')[0]}.so" if self.no_python_abi_suffix else name)

    def build_extensions(self) -> None:
        # A subclass's own build_extension may not expect to run in several threads.
        is_ours = type(self).build_extension is BuildExtension.build_extension
        if is_ours and len(self.extensions) > 1 and not _link_to_each_other(self.extensions):
            has_cuda = any(str(source).endswith(".cu") for ext in self.extensions for source in ext.sources)
            settings = read_settings()
            jobs = compile_count(settings, find_framework("torch").compile_memory, has_cuda)
            self._settings = settings._replace(jobs=jobs, shared_slots=SharedSlots(jobs))
            self.parallel = len(self.extensions)
        super().build_extensions()

    def build_extension(self, ext: setuptools.Extension) -> None:
        if not all(os.path.splitext(source)[1] in LANGUAGES for source in ext.sources):
            super().build_extension(_for_setuptools(ext))
            return
        try:
            library = resolve(
                self._request(ext), self._settings or read_settings(), force=bool(self.force)
            ).library
        except OpkilnError as error:
            raise CompileError(str(error)) from error
        target = self.get_ext_fullpath(ext.name)
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        # Replaced, not overwritten: a running process may have the old file mapped.
        shutil.copyfile(library.path, f"{target}.partial")
        os.chmod(f"{target}.partial", 0o755)
        os.replace(f"{target}.partial", target)

    def _request(self, ext: setuptools.Extension) -> Request:
        compiler: Any = self.compiler
        extra = _by_compiler(ext)
        macros: list[Any] = [*compiler.macros, *ext.define_macros, *((name,) for name in ext.undef_macros)]
        for_both = [
            *(["-g"] if self.debug else []),
            *(f"-U{macro[0]}" for macro in macros if len(macro) == 1),
        ]
        defines = {macro[0]: macro[1] for macro in macros if len(macro) == 2}
        if ext.py_limited_api:
            defines.setdefault("Py_LIMITED_API", _OLDEST_LIMITED_API)
        # The plan has these already, and under these names they would tie the cache to this environment.
        known = [*find_framework("torch").include_dirs(), *python.include_dirs()]
        folders = [os.fspath(folder) for folder in (*ext.include_dirs, *compiler.include_dirs)]
        folders = [folder for folder in folders if folder not in known and os.path.isdir(folder)]
        with_cuda = "cudart" in ext.libraries and "c10_cuda" in ext.libraries
        run_paths = [*ext.runtime_library_dirs, *compiler.runtime_library_dirs]
        standards = [flag for flag in extra["cxx"] if flag.startswith(("-std=c++", "-std=gnu++"))]
        request = Request(
            ext.name.rpartition(".")[2],
            "torch",
            os.getcwd(),
            sources=tuple(sorted(map(str, ext.sources))),
            include_dirs=tuple(folders),
            defines=tuple((name, None if value is None else str(value)) for name, value in defines.items()),
            cflags=(
                *_options(compiler.compiler_so),
                *for_both,
                *(f for f in extra["cxx"] if f not in standards),
            ),
            cxxflags=tuple(standards),
            cudaflags=(*for_both, *extra["nvcc"]),
            ldflags=(
                *map(os.fspath, ext.extra_objects),
                *(flag for flag in _options(compiler.linker_so) if flag != "-shared"),
                *(word for folder in run_paths for word in ("-Xlinker", "-rpath", "-Xlinker", folder)),
            ),
            last_ldflags=tuple(ext.extra_link_args),
            libraries=tuple(
                name for name in (*ext.libraries, *compiler.libraries) if not (with_cuda and name == "cudart")
            ),
            library_dirs=tuple(map(os.fspath, (*ext.library_dirs, *compiler.library_dirs))),
            cuda="required" if with_cuda else None,
            device_link_flags=tuple(extra["nvcc_dlink"]),
            tuned=False,
            # torch's ninja file has one rule for C and C++. Without ninja it leaves C to setuptools.
            c_as_cxx=self.use_ninja and find_program("ninja") is not None,
            links_framework=False,
        )
        return with_cuda_variables(request) if with_cuda else request


def _link_to_each_other(extensions: Sequence[setuptools.Extension]) -> bool:
    """Then they must be built in order."""
    names = {extension.name.rpartition(".")[2] for extension in extensions}
    inputs = " ".join(
        str(word) for e in extensions for word in (*e.libraries, *e.extra_objects, *e.extra_link_args)
    )
    return any(
        re.search(rf"(\b|-l){re.escape(name.removeprefix('lib'))}\b|\b{re.escape(name)}\b", inputs)
        for name in names
    )


def _for_setuptools(extension: setuptools.Extension) -> setuptools.Extension:
    """One with sources that opkiln does not compile, such as Cython's, with the flags that torch would add."""
    if any(str(source).endswith(".cu") for source in extension.sources):
        raise CompileError(f"{extension.name} mixes CUDA with sources other than C and C++. Split it in two.")
    request = Request(extension.name.rpartition(".")[2], "torch", ".")
    plain = copy.copy(extension)
    flags = find_framework("torch").compile_flags(request, "c++" if "c10" in extension.libraries else "c")
    plain.extra_compile_args = [*flags, *_by_compiler(extension)["cxx"]]
    return plain


def _by_compiler(extension: setuptools.Extension) -> dict[str, list[str]]:
    given: Any = extension.extra_compile_args
    if not isinstance(given, dict):
        given = {"cxx": given, "nvcc": given}
    return {name: [flag for flag in given.get(name, ()) if flag] for name in ("cxx", "nvcc", "nvcc_dlink")}


def _options(command: Sequence[str]) -> Sequence[str]:
    """What follows the program's name, and a launcher's, in one of setuptools' commands."""
    first = next((index for index, word in enumerate(command) if word.startswith("-")), len(command))
    return command[first:]
