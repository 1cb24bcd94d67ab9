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

from opkiln import _platform
from opkiln._base.errors import BuildError, DeclarationError
from opkiln._base.log import warn_once
from opkiln._builder import plan, record
from opkiln._builder.cmake import advice, model, reads, variables
from opkiln._builder.cmake.tree import Tree, build_tree
from opkiln._builder.context import BuildContext
from opkiln._builder.progress import Progress
from opkiln._builder.requirements import cmake_tool
from opkiln._builder.runner import Outcome, compile_count
from opkiln._builder.shortcuts import Shortcuts
from opkiln._cache.observe import merge
from opkiln._cache.path_map import is_within
from opkiln._formats import Inputs, Record
from opkiln._spec.request import CMakeProject
from opkiln._toolchain import flags
from opkiln._toolchain.compiler import probe


def build_target(
    context: BuildContext, project: CMakeProject, shortcuts: Shortcuts, progress: Progress
) -> tuple[list[str], Record, list[Inputs | None]]:
    """Builds the CMake target, and returns the files to keep (the library first), its record and what was read."""
    target, name = context.target, context.target.request.name
    source_dir = _source_dir(context, project)
    with build_tree(context, source_dir) as tree:
        progress.activity = f"building {name}: configuring with CMake"
        launcher, environment = shortcuts.cmake_launcher() or ((), {})
        configured, explain = _configure(context, project, source_dir, tree, launcher)
        cmake_targets = model.targets_for(tree.folder, project.target, name)
        progress.activity = f"building {name}: making {project.target}"
        jobs = compile_count(target.settings, target.framework.compile_memory, bool(target.gpu))
        outcome, parts, objects = tree.make(project.target, jobs, environment)
        if outcome.status:
            raise explain(f"making the CMake target {project.target}", outcome)
        files = _collect(cmake_targets, context.folder())
        groups = [group for cmake_target in cmake_targets for group in cmake_target.flag_groups]
        # CMake names an object after its source.
        sources = {path: path.rpartition(".dir/")[2].removesuffix(".o") for path in objects}
        described = record.describe(name, files[0], target.framework, sources, _common_cpu(context, groups))
    described["companions"] = [os.path.basename(file) for file in files[1:]]
    observer = context.observer()
    if any("=native" in text for _, text in groups):
        observer.asked(["CPU"])
    return files, described, [configured, observer.inputs, *parts]


def exported_commands(context: BuildContext, project: CMakeProject) -> list[dict[str, object]]:
    """Returns CMake's own compile database, without the flags that only gcc knows."""
    source_dir = _source_dir(context, project)
    with build_tree(context, source_dir) as tree:
        _configure(context, project, source_dir, tree)
        entries = json.loads(Path(tree.folder, "compile_commands.json").read_bytes())
        for entry in entries:
            words = []
            for word in shlex.split(entry.pop("command")):
                is_ours = word.startswith(f"@{tree.folder}/")
                words += flags.words_in_response_file(word[1:]) if is_ours else [word]
            entry["arguments"] = [word for word in words if word not in plan.family_flags("gcc", "c++")]
        return list(entries)


def _source_dir(context: BuildContext, project: CMakeProject) -> str:
    request = context.target.request
    folder = os.path.normpath(request.path(project.source_dir))
    if not os.path.isfile(os.path.join(folder, "CMakeLists.txt")):
        raise DeclarationError(
            f"extension {request.name!r}: {folder} has no CMakeLists.txt. Correct 'source_dir'."
        )
    return folder


def _configure(
    context: BuildContext, project: CMakeProject, source_dir: str, tree: Tree, launcher: Sequence[str] = ()
) -> tuple[Inputs | None, Callable[[str, Outcome], BuildError]]:
    """Configures the project, and returns what its scripts read and a function that words a step's failure."""
    # Always from an empty CMake cache, so that a removed option or a new glob result cannot linger.
    model.ask(tree.folder)
    trace = os.path.join(context.folder(), "trace.json")
    observer = context.observer([os.path.join(source_dir, "CMakeLists.txt")])
    options = variables.handed_in(context, tree.folder, launcher) | dict(project.options)
    argv = [
        *(cmake_tool("cmake"), "-S", source_dir, "-B", tree.folder, "-G", "Ninja"),
        *("--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"),
        *(f"-D{name}={value}" for name, value in options.items()),
    ]
    outcome = context.runner.run(
        argv, context.root, context.environment | variables.flag_environment(context, tree.folder)
    )
    calls = model.read_trace(trace)
    # CMake's own scripts lie wherever it is installed.
    files = {call.file for call in calls}
    own = {file for file in files if context.is_own(file) and not re.search(r"/cmake[-.\d]*/Modules/", file)}
    lacks_cuda = not context.toolkit and advice.enables_cuda([call for call in calls if call.file in own])
    if lacks_cuda and not outcome.status:
        warn_once(
            f"extension {context.target.request.name!r}: its CMake project enables CUDA, but its 'cuda' field "
            f"is not set, so its toolkit and GPU architectures are not checked. {advice.CUDA_REMEDY}"
        )

    def explain(step: str, failed: Outcome) -> BuildError:
        remedies = advice.exported_in_vain(failed.output, calls, own, options)
        if lacks_cuda or (
            not context.toolkit and re.search("CUDA", failed.output.partition("CMake Error")[2])
        ):
            remedies += f"\n{advice.CUDA_REMEDY}"
        return context.error(step, failed, remedies)

    if outcome.status:
        raise explain("configuring", outcome)
    scripts = model.configure_inputs(tree.folder)
    asked = model.what_scripts_asked(calls, [path for path in scripts if context.is_own(path)])
    # A glob that reaches into the tree would find CMake's trial sources, and what earlier builds generated.
    tops = [pattern.partition("/**/")[0] for _, pattern in asked.queries if "/**/" in pattern]
    is_globbed = is_within(tree.folder, context.store.top) and any(
        is_within(tree.folder, top) or fnmatch.fnmatch(tree.folder, f"{top}/*") for top in tops
    )
    if is_globbed or tree.has_leftovers(asked.written):
        tree.start_anew(outside_the_cache=is_globbed)
        return _configure(context, project, source_dir, tree, launcher)
    unused = outcome.output.partition("Manually-specified variables were not used")[2].split()
    for name in (name for name, _ in project.options if name in unused):
        warn_once(
            f"the CMake project of {context.target.request.name} does not use the option {name}. Check its spelling."
        )
    observer.read([*scripts, *filter(os.path.isfile, asked.read)])
    for words, folders in asked.commands:
        reads.note_unless_written(reads.files_in_command(context, words, folders), observer)
    movable = [path for path in asked.tested if context.target.paths.to_placeholder(path) != path]
    observer.sought(["/"], [path.lstrip("/") for path in movable])
    observer.asked(_with_placeholders(context, asked.queries))
    copies = observer.sibling()
    copied_folders = list(filter(os.path.isdir, asked.copied))
    copies.asked(_with_placeholders(context, [("glob", f"{folder}/**") for folder in copied_folders]))
    copies.read(filter(os.path.isfile, asked.copied))
    copies.read(str(path) for folder in copied_folders for path in Path(folder).rglob("*") if path.is_file())
    tree.note_copied(copies.inputs)
    is_settled = not observer.unsettled and not copies.unsettled
    return merge([observer.inputs, copies.inputs]) if is_settled else None, explain


def _with_placeholders(context: BuildContext, queries: Sequence[tuple[str, str]]) -> list[str]:
    return [
        f"{kind} {context.target.paths.to_placeholder(subject)}"
        for kind, subject in queries
        if not subject.startswith(tuple(context.fixed))
    ]


def _collect(cmake_targets: Sequence[model.CMakeTarget], folder: str) -> list[str]:
    """Copies the library, and the project's libraries that it needs, directly or not."""
    offered = {}
    for cmake_target in cmake_targets[1:]:
        if cmake_target.kind == "SHARED_LIBRARY":
            with _platform.open_binary(cmake_target.artifact) as library:
                offered[library.soname() or os.path.basename(cmake_target.artifact)] = cmake_target.artifact
    if not os.path.isfile(cmake_targets[0].artifact):
        raise BuildError(
            f"CMake did not make {cmake_targets[0].artifact}. Check the target's post-build commands."
        )
    files = [shutil.copy(cmake_targets[0].artifact, folder)]
    for file in files:
        with _platform.open_binary(file) as library:
            needed = [name for name in library.needed() if name in offered]
        files += [shutil.copy(offered.pop(name), os.path.join(folder, name)) for name in needed]
    return files


def _common_cpu(context: BuildContext, groups: Sequence[tuple[str, str]]) -> set[str]:
    """Returns the CPU features that every file may use. A file with more is taken to be chosen at run time."""
    features = []
    for language, text in set(groups):
        if language in context.compilers:
            words = [value for option, value in flags.split_options(shlex.split(text), ["-m"]) if option]
            chosen = [f"-m{word}" for word in words]
            own = context.compilers[language]
            if chosen:
                own = probe(
                    context.target.commands[language], language, chosen, context.root, context.environment
                )
            features.append({*own.cpu, *context.compilers[language].cpu})
    return set.intersection(*features) if features else set()
