"""torch's setuptools classes. What they build needs nothing of opkiln at run time."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Sequence
from typing import Any

import setuptools
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from opkiln import _platform
from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._base.settings import Settings, read_settings
from opkiln._builder.runner import SharedSlots, compile_count
from opkiln._platform import find_program, python
from opkiln._resolve import resolve
from opkiln._spec.request import LANGUAGES, Request, Style
from opkiln._target import adapter_for, find_framework
from opkiln._toolchain.flags import values_of
from opkiln.compat import _stock
from opkiln.compat._torch_extensions import OfCuda, flags_by_compiler

_OLDEST_LIMITED_API = "0x030A0000"  # torch's own choice: the oldest Python that it supports


_Stock: Any = _stock.build_extension_class()
_COMPILING = ("compile", "_compile")
_PROGRAMS = ("compiler_so", "compiler_so_cxx", "compiler_cxx", "linker_so", "linker_so_cxx")


class BuildExtension(_Stock):  # type: ignore[misc]
    """Builds through opkiln's cache, with the flags that setuptools and torch would use."""

    compiler: Any

    def __init__(
        self, *args: Any, no_python_abi_suffix: bool = False, use_ninja: bool = True, **kwargs: Any
    ) -> None:
        super(_Stock, self).__init__(*args, **kwargs)
        self.__is_all_torchs = False
        self.no_python_abi_suffix, self.use_ninja = no_python_abi_suffix, use_ninja
        self.__settings: Settings | None = None
        self.__compiler_in_use = threading.RLock()
        self.__own_methods: dict[str, Any] = {}
        """The compiler's, as they were before the build."""
        self.__methods: dict[str, Any] = {}
        """Those that its forwarders call: its own, or torch's."""

    def finalize_options(self) -> None:
        super(_Stock, self).finalize_options()  # torch's sets `force`, and leaves the judging to ninja

    def build_extensions(self) -> None:
        if base := _later_builder(type(self)):
            self.__is_all_torchs, self.force = True, True
            self.use_ninja = self.use_ninja and _stock.module().is_ninja_available()
            names = ", ".join(extension.name for extension in self.extensions)
            reason = f"the build command also derives from {base.__name__}, which builds in its own way"
            _stock.hand_over(names, reason, super().build_extensions)
            return
        # A subclass's own build_extension may not expect to run in several threads.
        is_ours = type(self).build_extension is BuildExtension.build_extension
        if (
            is_ours
            and len(self.extensions) > 1
            and not _link_to_each_other(self.extensions)
            and not any(map(self.__why_only_torch, self.extensions))
        ):
            has_cuda = any(map(_has_cuda, self.extensions))
            settings = read_settings()
            jobs = compile_count(settings, adapter_for("torch").compile_memory, has_cuda)
            self.__settings = settings._replace(jobs=jobs, shared_slots=SharedSlots(jobs))
            self.parallel = len(self.extensions)
        # A subclass may wrap these later, and its wrapper must then reach torch's.
        self.__methods = self.__own_methods = {name: getattr(self.compiler, name) for name in _COMPILING}
        if not is_ours and not _wrapped_method(self.compiler):
            self.compiler.__dict__.update({name: _Forwarder(self.__compile, name) for name in _COMPILING})
        build_ext.build_extensions(self)

    def build_extension(self, ext: setuptools.Extension) -> None:
        if self.__is_all_torchs:
            super().build_extension(ext)
            return None
        os.makedirs(self.build_temp, exist_ok=True)
        try:
            with self.__compiler_in_use:
                if reason := self.__why_only_torch(ext):
                    return self.__hand_over(ext, reason)
                request = self.__request(ext)
            try:
                library = resolve(request, self.__settings or read_settings(), force=bool(self.force)).library
            except UnavailableError as error:
                return self.__hand_over(ext, error)
        except OpkilnError as error:
            raise CompileError(str(error)) from error
        target = self.get_ext_fullpath(ext.name)
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        # Replaced, not overwritten: a running process may have the old file mapped.
        shutil.copyfile(library.path, f"{target}.partial")
        os.chmod(f"{target}.partial", 0o755)
        os.replace(f"{target}.partial", target)

    def __why_only_torch(self, ext: setuptools.Extension) -> str | None:
        sources = list(map(str, ext.sources))
        if other := next((name for name in sources if os.path.splitext(name)[1] not in LANGUAGES), None):
            return f"opkiln does not compile {os.path.basename(other)}"
        if isinstance(ext, setuptools.extension.Library):
            return "it is a library, not a module"
        for name in (
            name for name in vars(_Stock) if callable(getattr(_Stock, name)) and not name.startswith("__")
        ):
            is_private = name.startswith("_") and not _stock.is_torchs(getattr(self, name))
            if is_private or not _stock.is_torchs(getattr(_Stock, name)):
                return f"the program has replaced BuildExtension.{name}"
        if changed := _wrapped_method(self.compiler) or _changed_program(self.compiler):
            return f"the setup script has replaced the compiler's {changed}"
        if reason := _stock.why_only_torch(sources, _has_cuda(ext) or "amdhip64" in ext.libraries):
            return reason
        try:
            find_framework("torch")
        except UnavailableError as error:
            return str(error)
        return None

    def __compile(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for the compiler's methods. A subclass that compiles an extension's sources itself gets torch's."""
        sources = set(map(str, args[0] if args else kwargs["sources"])) if name == "compile" else set()
        owner = next((ext for ext in self.extensions if sources.intersection(map(str, ext.sources))), None)
        if not owner or self.__methods is not self.__own_methods:
            return self.__methods[name](*args, **kwargs)
        ext = copy.copy(owner)
        ext.extra_compile_args = kwargs.get("extra_postargs") or []

        def compile_with_torchs_flags() -> Any:
            return self.__methods[name](*args, **kwargs | {"extra_postargs": ext.extra_compile_args})

        return self.__as_torch(ext, "the setup script calls the compiler itself", compile_with_torchs_flags)

    def __hand_over(self, ext: setuptools.Extension, reason: str | UnavailableError) -> None:
        def build() -> None:
            with contextlib.suppress(FileNotFoundError):  # or setuptools would take it for up to date
                os.unlink(self.get_ext_fullpath(ext.name))
            build_ext.build_extension(self, ext)

        self.__as_torch(ext, reason, build)

    def __as_torch(
        self, ext: setuptools.Extension, reason: str | UnavailableError, step: Callable[[], Any]
    ) -> Any:
        """Runs `step` with the compiler and `ext` as torch's builder would have prepared them."""

        def build() -> Any:
            before = dict(self.compiler.__dict__)
            self.compiler.__dict__.update(self.__own_methods)
            # torch's build_extensions adds its flags, and installs its ways to compile. This copy builds nothing.
            preparer: Any = copy.copy(self)
            preparer.extensions, preparer.parallel = [ext], None
            preparer.use_ninja = self.use_ninja and _stock.module().is_ninja_available()
            preparer.build_extension = lambda extension: None
            try:
                _Stock.build_extensions(preparer)
                self.__methods = {name: getattr(self.compiler, name) for name in _COMPILING}
                wrappers = {
                    name: before[name]
                    for name in _COMPILING
                    if before.get(name, self.__own_methods[name]) != self.__own_methods[name]
                }
                self.compiler.__dict__.update(wrappers)
                return step()
            finally:
                self.compiler.__dict__.clear()
                self.compiler.__dict__.update(before)
                self.__methods = self.__own_methods

        with self.__compiler_in_use:
            return _stock.hand_over(ext.name, reason, build)

    def __request(self, ext: setuptools.Extension) -> Request:
        compiler: Any = self.compiler
        extra = flags_by_compiler(ext)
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
        with_cuda = "cudart" in ext.libraries and "c10_cuda" in ext.libraries

        def own(folders: Sequence[str]) -> list[str]:
            return [str(folder) for folder in folders if not (with_cuda and isinstance(folder, OfCuda))]

        # In torch the flags of CFLAGS and CPPFLAGS come first, so their folders win and their macros lose.
        options = _options(compiler.compiler_so)
        contested = {text.partition("=")[0] for text in values_of(options, ("-D", "-U"))} & {*defines}
        folders = [
            folder
            for folder in own([*values_of(options, ["-I"]), *ext.include_dirs, *compiler.include_dirs])
            if folder not in known and os.path.isdir(folder)
        ]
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
                *options,
                *(
                    f"-D{name}" if defines[name] is None else f"-D{name}={defines[name]}"
                    for name in sorted(contested)
                ),
                *for_both,
                *(f for f in extra["cxx"] if f not in standards),
            ),
            cxxflags=tuple(standards),
            cudaflags=(*for_both, *extra["nvcc"]),
            ldflags=(
                *map(os.fspath, [*ext.extra_objects, *compiler.objects]),
                *(flag for flag in _options(compiler.linker_so) if flag != "-shared"),
                *(word for folder in run_paths for word in _platform.linker().run_path(folder)),
            ),
            libraries=tuple(
                name for name in (*ext.libraries, *compiler.libraries) if not (with_cuda and name == "cudart")
            ),
            library_dirs=tuple(own([*ext.library_dirs, *compiler.library_dirs])),
            cuda="required" if with_cuda else None,
            style=Style(
                opkiln_defaults=False,
                last_ldflags=tuple(ext.extra_link_args),
                device_link_flags=tuple(extra["nvcc_dlink"]),
                # torch's ninja file has one rule for C and C++. Without ninja it leaves C to setuptools.
                c_as_cxx=self.use_ninja and find_program("ninja") is not None,
                links_framework=False,
            ),
        )
        return (
            _stock.with_cuda_settings(request, through_shell=False)
            if with_cuda or _has_cuda(ext)
            else request
        )


def _link_to_each_other(extensions: Sequence[setuptools.Extension]) -> bool:
    """Returns whether one of the extensions is linked to another, so that they must be built in order."""
    names = {extension.name.rpartition(".")[2] for extension in extensions}
    inputs = " ".join(
        str(word) for e in extensions for word in (*e.libraries, *e.extra_objects, *e.extra_link_args)
    )
    return any(
        re.search(rf"(\b|-l){re.escape(name.removeprefix('lib'))}\b|\b{re.escape(name)}\b", inputs)
        for name in names
    )


class _Forwarder:
    def __init__(self, call: Callable[..., Any], name: str) -> None:
        self._call, self._name = call, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._name, *args, **kwargs)


def _later_builder(command: type) -> type | None:
    """Returns a base class that torch's builder would go on to, and that has its own way to build."""
    later = command.__mro__[command.__mro__.index(_Stock) + 1 :]
    others = (base for base in later if base not in build_ext.__mro__)
    return next((base for base in others if {"build_extension", "build_extensions"} & {*vars(base)}), None)


def _wrapped_method(compiler: Any) -> str | None:
    for name in (
        *_COMPILING,
        "spawn",
        "call",
        "link",
        "link_shared_object",
        "object_filenames",
        "_setup_compile",
        "_get_cc_args",
    ):
        method = getattr(compiler, name, None)
        code = getattr(getattr(method, "__func__", method), "__code__", None)
        if method and not isinstance(method, _Forwarder) and not (code and "distutils" in code.co_filename):
            return name
    return None


def _changed_program(compiler: Any) -> str | None:
    usual = importlib.import_module("distutils.ccompiler").new_compiler()  # setuptools' own copy
    importlib.import_module("distutils.sysconfig").customize_compiler(usual)
    return next(
        (
            name
            for name in _PROGRAMS
            if list(getattr(compiler, name, ()))[:1] != list(getattr(usual, name, ()))[:1]
        ),
        None,
    )


def _has_cuda(extension: setuptools.Extension) -> bool:
    return any(str(source).endswith(".cu") for source in extension.sources)


def _options(command: Sequence[str]) -> Sequence[str]:
    """Returns what follows the program's name, and a launcher's, in one of setuptools' commands."""
    first = next((index for index, word in enumerate(command) if word.startswith("-")), len(command))
    return command[first:]
