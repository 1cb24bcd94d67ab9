"""Entries of compile_commands.json, from the same plan as the build."""

from __future__ import annotations

from opkiln._builder.context import BuildContext, open_context
from opkiln._cache.location import writable_store
from opkiln._target import Target


def compile_commands(target: Target) -> list[dict[str, object]]:
    """Returns the target's entries for clangd: with the stock headers, and without flags that only gcc knows."""
    with open_context(target, writable_store(target.settings.cache_dir)) as context:
        if target.request.cmake:
            from opkiln._builder.cmake import exported_commands

            return exported_commands(context, target.request.cmake)
        return [
            {"directory": context.root, "file": path, "arguments": _arguments(context, path)}
            for path in target.sources
        ]


def _arguments(context: BuildContext, source: str) -> list[str]:
    language = context.target.request.language(source)
    if language != "cuda" or not context.toolkit:
        return [*context.compilers[language].argv, *context.flags[language], "-x", language, "-c", source]
    return [
        *context.compilers["c++"].argv,
        *context.toolkit.editor_flags(context.flags["cuda"]),
        "-c",
        source,
    ]
