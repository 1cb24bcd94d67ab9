"""Entries of compile_commands.json, from the same plan as the build."""

from __future__ import annotations

from opkiln._build.workshop import Workshop, open_workshop
from opkiln._cache.location import writable_store
from opkiln._job import Job
from opkiln._toolchain.flags import split_options


def compile_commands(job: Job) -> list[dict[str, object]]:
    """With the stock headers, and without the flags that only gcc knows, since the reader is clangd."""
    with open_workshop(job, writable_store(job.settings.cache_dir)) as shop:
        if job.request.cmake:
            from opkiln._build.cmake import exported_commands

            return exported_commands(shop, job.request.cmake)
        return [
            {"directory": shop.root, "file": path, "arguments": _arguments(shop, path)}
            for path in job.sources
        ]


def _arguments(shop: Workshop, source: str) -> list[str]:
    language = shop.job.request.language(source)
    if language != "cuda" or not shop.toolkit:
        return [*shop.compilers[language].words, *shop.flags[language], "-x", language, "-c", source]
    options = split_options(shop.flags["cuda"], ("-D", "-U", "-I", "-isystem", "-include", "-std"))
    shared = [option + value.strip('"') for option, value in options if option]
    toolkit = [
        f"--cuda-path={shop.toolkit.home}",
        *(f"-isystem{folder}" for folder in shop.toolkit.include_dirs),
    ]
    return [
        *shop.compilers["c++"].words,
        "-x",
        "cuda",
        "--cuda-host-only",
        "--no-cuda-version-check",
        *toolkit,
        *shared,
        "-c",
        source,
    ]
