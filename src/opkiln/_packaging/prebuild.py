"""Builds a package's libraries, and lays them out as a wheel ships them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from opkiln import _gpu
from opkiln._audit import undefined_in
from opkiln._base.errors import BuildError, DeclarationError
from opkiln._base.settings import Settings, read_words
from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._cache.location import readable_stores
from opkiln._cache.observe import no_inputs
from opkiln._cache.path_map import PathMap
from opkiln._formats import LABEL_FORMAT, Inputs, Label, vendor_in
from opkiln._packaging.layout import Layout
from opkiln._resolve import Resolved, all_of, prebuilt, resolve
from opkiln._spec.request import GPU_SOURCES, Audience, Request
from opkiln._target import Target, find_sources
from opkiln._target.cpu import levels_for


def variants_of(request: Request, platform: str | None) -> Iterator[Request]:
    """Yields a request for each CPU level and each GPU vendor, and without a GPU where that is optional."""
    audience = Audience(wheel=True, platform=platform)
    request = request.replaced_throughout(audience=audience)
    _require_one_build_of_each_dependency(request)
    kinds = []
    if request.cuda == "optional" and (request.cmake or find_sources(request, with_gpu=False)):
        kinds.append(request._replace(cuda="off"))
    sources = find_sources(request, request.cuda != "off")
    has_gpu_code = request.cuda in ("required", "optional") or any(
        path.endswith(GPU_SOURCES) for path in sources
    )
    vendors = _gpu.vendors_of_a_wheel(request, sources) if has_gpu_code else []
    kinds += [request.replaced_throughout(audience=audience._replace(vendor=vendor)) for vendor in vendors]
    for kind in kinds if vendors else [request]:
        for level in levels_for(request) or [""]:
            yield kind._replace(cpu_variants=(level,) if level else ())


def prebuild(
    variant: Request, settings: Settings, layout: Layout, shipped: Collection[str], into: Path
) -> str:
    """Builds a folder with one library into `into`. Returns a diagnosis if the library has undefined symbols."""
    resolved = resolve(variant, settings)
    _lay_out(resolved, settings, layout, shipped, into)
    # Another platform's linker has refused those.
    return "" if variant.audience.platform else undefined_in(resolved.library.path)


def still_fitting(request: Request, layout: Layout, folder: Path) -> Iterator[tuple[Path, Label, list[str]]]:
    """Yields the libraries in `folder` that were built from today's sources and flags, for any framework version.

    Each comes with the files that its build read.
    """
    paths = _SourceTree(request, layout)
    for variant in sorted(folder.glob("*")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            label = prebuilt.read_label(str(variant))
            is_whole = digest.of_file(str(variant / label["record"]["file"]))[0] == label["digest"]
            sources = find_sources(request, with_gpu=bool(built := label["record"]["cuda"]))
            sources = _gpu.sources_for(vendor_in(built), sources) if built else sources
            same = label["declaration"] == prebuilt.declaration_of(request, [*map(layout.place_of, sources)])
            if (
                is_whole
                and same
                and label["flags"] == _flag_variables()
                and not any(Checker(paths).changes(label["inputs"]))
            ):
                yield variant, label, list(map(paths.to_path, label["inputs"]["project"]["files"]))


def _flag_variables() -> str:
    compiling = [read_words(variable) for variable in ("CPPFLAGS", "CFLAGS", "CXXFLAGS")]
    return digest.of_value([*compiling, *filter(None, [read_words("LDFLAGS")])])


def _require_one_build_of_each_dependency(request: Request) -> None:
    for dependency in request.with_dependencies()[:-1]:
        if len(levels_for(dependency)) > 1:
            raise DeclarationError(
                f"{request.name!r} is linked to one build of {dependency.name!r}, which has several 'cpu_variants'. "
                "Keep one level there, or choose among them inside that library."
            )


def _lay_out(
    resolved: Resolved, settings: Settings, layout: Layout, shipped: Collection[str], into: Path
) -> None:
    library = resolved.library
    record = library.record
    target = Target(
        resolved.request._replace(cuda="required" if record["cuda"] else "off"),
        settings,
        all_of(resolved.dependencies),
    )
    label: Label = {
        "format": LABEL_FORMAT,
        "digest": digest.of_file(library.path)[0],
        "identity": library.digest,
        "size": os.path.getsize(library.path),
        "declaration": prebuilt.declaration_of(target.request, [*map(layout.place_of, target.sources)]),
        "flags": _flag_variables(),
        "inputs": _shipped_inputs(target, layout, library.digest, shipped),
        "record": record,
    }
    # One name for each kind of machine served, so that a newer build replaces an older one.
    parts = [f"{name}{value.lstrip('>=')}" for name, value in record["facts"].items()]
    parts += [*target.request.cpu_variants, *filter(None, [target.request.audience.platform])]
    parts += ["ROCm"] * (target.vendor == "rocm")
    audience = digest.of_value(
        [record["facts"], record["machine"], record["python"], record["cpu"], record["cuda"]]
    )
    folder = into / "-".join([*(part.replace(" ", "") for part in parts), audience[:8]])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in (record["file"], *record["companions"]):
        shutil.copyfile(os.path.join(os.path.dirname(library.path), name), folder / name)
        (folder / name).chmod(0o755)
    (folder / prebuilt.LABEL_FILE).write_text(json.dumps(label, indent=1, sort_keys=True), encoding="utf-8")


def _shipped_inputs(target: Target, layout: Layout, library_digest: str, shipped: Collection[str]) -> Inputs:
    """Returns the inputs that can be checked once installed, without fingerprints, which differ with each build."""
    results = (
        r
        for store in readable_stores(target.settings.cache_dir)
        for r in store.matches(target.key, target.paths)
    )
    result = next((result for result in results if result["artifact"].endswith(library_digest)), None)
    if result is None:
        raise BuildError(f"the sources of {target.request.name!r} changed while it was built. Build again.")
    read, inputs = result["inputs"], no_inputs()
    folders = {str(parent) for path in shipped for parent in Path(path).parents}
    # Each file that the compiler read is shipped, even one that the scan did not foresee.
    for name, (content, _) in read["project"]["files"].items():
        path, name_in_wheel = _in_wheel(name, target, layout)
        if path in shipped or (content and path):
            inputs["project"]["files"][name_in_wheel] = [content, None]
    for name, (sought, _) in read["project"]["absent"].items():
        path, name_in_wheel = _in_wheel(name, target, layout)
        if path in folders:
            inputs["project"]["absent"][name_in_wheel] = [sought, None]
    inputs["queries"] = {
        query: answer for query, answer in read["queries"].items() if query.startswith("glob <root>")
    }
    return inputs


def _in_wheel(name: str, target: Target, layout: Layout) -> tuple[str, str]:
    """Returns an input's path here, or "" if it is the machine's, and its name once the wheel is installed."""
    path = target.paths.to_path(name)
    if not name.startswith("<root>") and not layout.is_installed(path):
        return "", name
    place = layout.place_of(path)
    return os.path.normpath(
        path
    ), name if place == path else f"<root>/{os.path.relpath(place, target.request.root)}"


class _SourceTree(PathMap):
    """Takes the names of a wheel's inputs back to the files that they were copied from."""

    def __init__(self, request: Request, layout: Layout) -> None:
        super().__init__({"root": request.root})
        self._layout = layout

    def to_path(self, name: str) -> str:
        return self._layout.origin_of(super().to_path(name))
