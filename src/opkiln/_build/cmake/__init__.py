"""Builds one target of a CMake project, out of tree."""

from __future__ import annotations

import fnmatch
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from opkiln._build import plan, record
from opkiln._build.cmake import advice, model, reads, variables
from opkiln._build.cmake.tree import Tree, build_tree
from opkiln._build.progress import Progress
from opkiln._build.requirements import cmake_tool
from opkiln._build.runner import Outcome, compile_count
from opkiln._build.workshop import Workshop
from opkiln._cache.anchors import is_within
from opkiln._cache.inputs import Inputs
from opkiln._cache.observe import merge
from opkiln._errors import BuildError, DeclarationError
from opkiln._host.elf import ElfFile
from opkiln._log import warn_once
from opkiln._spec.request import CMakeProject
from opkiln._toolchain import flags
from opkiln._toolchain.compiler import probe
from opkiln._variants import Record


def build_target(
    shop: Workshop, project: CMakeProject, progress: Progress
) -> tuple[list[str], Record, list[Inputs | None]]:
    """The files to keep, the library first; its record; and what the build read."""
    job, name = shop.job, shop.job.request.name
    source_dir = _source_dir(shop, project)
    with build_tree(shop, source_dir) as tree:
        progress.activity = f"building {name}: configuring with CMake"
        configured, explain = _configure(shop, project, source_dir, tree)
        targets = model.targets_for(tree.folder, project.target, name)
        progress.activity = f"building {name}: making {project.target}"
        jobs = compile_count(job.settings, job.framework.compile_memory, bool(job.cuda))
        outcome, parts, objects = tree.make(project.target, jobs)
        if outcome.status:
            raise explain(f"making the CMake target {project.target}", outcome)
        files = _collect(targets, shop.folder())
        groups = [group for target in targets for group in target.flag_groups]
        described = record.describe(name, files[0], job.framework, objects, _common_cpu(shop, groups))
    described["companions"] = [os.path.basename(file) for file in files[1:]]
    observer = shop.observer()
    if any("=native" in text for _, text in groups):
        observer.asked(["CPU"])
    return files, described, [configured, observer.inputs, *parts]


def exported_commands(shop: Workshop, project: CMakeProject) -> list[dict[str, object]]:
    """CMake's own compile database, without the flags that only gcc knows."""
    source_dir = _source_dir(shop, project)
    with build_tree(shop, source_dir) as tree:
        _configure(shop, project, source_dir, tree)
        entries = json.loads(Path(tree.folder, "compile_commands.json").read_bytes())
        for entry in entries:
            words = []
            for word in shlex.split(entry.pop("command")):
                is_ours = word.startswith(f"@{tree.folder}/")
                words += flags.words_in_response_file(word[1:]) if is_ours else [word]
            entry["arguments"] = [word for word in words if word not in plan.family_flags("gcc", "c++")]
        return list(entries)


def _source_dir(shop: Workshop, project: CMakeProject) -> str:
    request = shop.job.request
    folder = os.path.normpath(request.path(project.source_dir))
    if not os.path.isfile(os.path.join(folder, "CMakeLists.txt")):
        raise DeclarationError(
            f"extension {request.name!r}: {folder} has no CMakeLists.txt. Correct 'source_dir'."
        )
    return folder


def _configure(
    shop: Workshop, project: CMakeProject, source_dir: str, tree: Tree
) -> tuple[Inputs | None, Callable[[str, Outcome], BuildError]]:
    """Gives what the scripts read, and a function that words the failure of a step."""
    # Always from an empty CMake cache, so that a removed option or a new glob result cannot linger.
    model.ask(tree.folder)
    trace = os.path.join(shop.folder(), "trace.json")
    observer = shop.observer([os.path.join(source_dir, "CMakeLists.txt")])
    options = variables.handed_in(shop, tree.folder) | dict(project.options)
    argv = [
        *(cmake_tool("cmake"), "-S", source_dir, "-B", tree.folder, "-G", "Ninja"),
        *("--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"),
        *(f"-D{name}={value}" for name, value in options.items()),
    ]
    outcome = shop.runner.run(
        argv, shop.root, shop.environment | variables.flag_environment(shop, tree.folder)
    )
    calls = model.read_trace(trace)
    # CMake's own scripts lie wherever it is installed.
    files = {call.file for call in calls}
    own = {file for file in files if shop.is_own(file) and not re.search(r"/cmake[-.\d]*/Modules/", file)}
    lacks_cuda = not shop.toolkit and advice.enables_cuda([call for call in calls if call.file in own])
    if lacks_cuda and not outcome.status:
        warn_once(
            f"extension {shop.job.request.name!r}: its CMake project enables CUDA, but its 'cuda' field "
            f"is not set, so its toolkit and GPU architectures are not checked. {advice.CUDA_REMEDY}"
        )

    def explain(step: str, failed: Outcome) -> BuildError:
        remedies = advice.exported_in_vain(failed.output, calls, own, options)
        if lacks_cuda or (
            not shop.toolkit and re.search("CUDA|nvcc", failed.output.partition("CMake Error")[2])
        ):
            remedies += f"\n{advice.CUDA_REMEDY}"
        return shop.error(step, failed, remedies)

    if outcome.status:
        raise explain("configuring", outcome)
    scripts = model.configure_inputs(tree.folder)
    asked = model.what_scripts_asked(calls, [path for path in scripts if shop.is_own(path)])
    # A glob that reaches into the tree would find CMake's trial sources, and what earlier builds generated.
    tops = [pattern.partition("/**/")[0] for _, pattern in asked.queries if "/**/" in pattern]
    is_globbed = is_within(tree.folder, shop.store.top) and any(
        is_within(tree.folder, top) or fnmatch.fnmatch(tree.folder, f"{top}/*") for top in tops
    )
    if is_globbed or tree.has_leftovers(asked.written):
        tree.start_anew(outside_the_cache=is_globbed)
        return _configure(shop, project, source_dir, tree)
    unused = outcome.output.partition("Manually-specified variables were not used")[2].split()
    for name in (name for name, _ in project.options if name in unused):
        warn_once(
            f"the CMake project of {shop.job.request.name} does not use the option {name}. Check its spelling."
        )
    observer.read([*scripts, *filter(os.path.isfile, asked.read)])
    for words, folders in asked.commands:
        reads.note_unless_written(reads.files_in_command(shop, words, folders), observer)
    anchored = [path for path in asked.tested if shop.job.anchors.abstract(path) != path]
    observer.sought(["/"], [path.lstrip("/") for path in anchored])
    observer.asked(_anchored(shop, asked.queries))
    copies = observer.sibling()
    copied_folders = list(filter(os.path.isdir, asked.copied))
    copies.asked(_anchored(shop, [("glob", f"{folder}/**") for folder in copied_folders]))
    copies.read(filter(os.path.isfile, asked.copied))
    copies.read(str(path) for folder in copied_folders for path in Path(folder).rglob("*") if path.is_file())
    tree.note_copied(copies.inputs)
    is_settled = not observer.unsettled and not copies.unsettled
    return merge([observer.inputs, copies.inputs]) if is_settled else None, explain


def _anchored(shop: Workshop, queries: Sequence[tuple[str, str]]) -> list[str]:
    return [
        f"{kind} {shop.job.anchors.abstract(subject)}"
        for kind, subject in queries
        if not subject.startswith(tuple(shop.fixed))
    ]


def _collect(targets: Sequence[model.Target], folder: str) -> list[str]:
    """Copies the library, and the project's libraries that it needs, directly or not."""
    offered = {}
    for target in targets[1:]:
        if target.kind == "SHARED_LIBRARY":
            with ElfFile(target.artifact) as library:
                offered[library.soname() or os.path.basename(target.artifact)] = target.artifact
    if not os.path.isfile(targets[0].artifact):
        raise BuildError(f"CMake did not make {targets[0].artifact}. Check the target's post-build commands.")
    files = [shutil.copy(targets[0].artifact, folder)]
    for file in files:
        with ElfFile(file) as library:
            needed = [name for name in library.needed() if name in offered]
        files += [shutil.copy(offered.pop(name), os.path.join(folder, name)) for name in needed]
    return files


def _common_cpu(shop: Workshop, groups: Sequence[tuple[str, str]]) -> set[str]:
    """What every file may use. A file with more is taken to be chosen at run time."""
    features = []
    for language, text in set(groups):
        if language in shop.compilers:
            words = [value for option, value in flags.split_options(shlex.split(text), ["-m"]) if option]
            chosen = [f"-m{word}" for word in words]
            own = shop.compilers[language]
            if chosen:
                own = probe(shop.job.commands[language], language, chosen, shop.root, shop.environment)
            features.append({*own.cpu, *shop.compilers[language].cpu})
    return set.intersection(*features) if features else set()
