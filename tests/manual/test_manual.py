"""Each page of the manual is run from top to bottom, in a folder of its own."""

import os
import re
import shlex
import shutil
import sys

import pytest

from opkiln._cli import make_parser
from tests.support import REPOSITORY, finish, program, write

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
PREAMBLE = f"""
    set -euxo pipefail
    make() {{ command make -C {shlex.quote(str(REPOSITORY))} VENV="$VENV" -o "$VENV/.demo" -o "$VENV/.dev" "$@"; }}
    srun() {{ "$@"; }}
"""
# What cannot run here as it stands, and what does in its place.
STAND_INS = {
    "make test": "make -n test",  # this is running
    "opkiln warm": ": ",  # tests/fast_headers does it
    "/opt/opkiln": "$PWD/opt",
    "/tmp/opkiln-$USER": "$PWD/scratch",
    "$HOME": "$PWD",
    "ray.init(": "dict(",
}
EXPECTED = {
    "README.md": [
        "torch: the loss falls from 1.72 to 0.02",
        "jax: the loss falls from 1.72 to 0.02",
        "from the build",
        "from the cache",
        "it agrees with torch: True",
    ],
    "getting-started.md": ["tensor([-0.7500,  0.5000]) cache", "2 passed"],
    "debugging.md": [
        "index 4 of 'x' is out of bounds",
        "sums.cu:8: race on shared memory: this write and the read at",
        "[ 6. 22.]",
        "x = float32[2, 33]",
        "1 passed",
    ],
    "torch-loader.md": ["loaded", "greeter "],
    "clusters.md": ["mypkg  pushed", "mypkg  remote", "9.0"],
}


def blocks_of(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text())


def script_for(page, folder):
    """Python blocks that follow one another are one program."""
    lines, is_in_python = [PREAMBLE], False
    for index, (language, original) in enumerate(blocks_of(page)):
        text = original
        for written, run in STAND_INS.items():
            text = text.replace(written, run)
        if named := re.match(r"(?:#|//) ([\w/.]+\.\w+)\n", text):
            write(folder / named[1], text)
        elif language == "python":
            if not is_in_python:
                source, is_in_python = folder / f"block{index}.py", True
                lines.append(f"python {source.name}")
            with open(source, "a") as file:
                file.write(text)
        elif language != "text":
            assert language in ("sh", "dockerfile"), f"nothing runs this block:\n{text}"
            text = re.sub(r"(?m)^(.*)  # fails$", r"if \1 2>&1; then exit 1; fi", text)
            lines += [text] if language == "sh" else re.findall(r"(?m)^RUN (.*opkiln.*)", text)
            is_in_python = False
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_every_block_runs(shared_project, page):
    for needed in {"portable.md": ["nvcc"], "cmake.md": ["cmake"], "clusters.md": ["openssl"]}.get(
        page.name, ()
    ):
        program(needed)
    folder = shared_project.folder / page.stem
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    write(folder / ".gitignore", "build/\n")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = {
        "PATH": path,
        "VENV": sys.prefix,
        "DEMO_CACHE": shared_project.cache,
        "MAKEFLAGS": None,
        "CXXFLAGS": "-O0",
    }

    done = finish(shared_project.spawn(["bash", "-c", script_for(page, folder)], cwd=folder, **variables))

    assert done.returncode == 0, done.stdout + done.stderr
    assert [text for text in EXPECTED.get(page.name, ()) if text not in done.stdout] == [], done.stdout


def test_every_command_in_the_running_text_is_a_valid_one():
    commands = {found for page in PAGES for found in re.findall(r"`opkiln ([a-z][^`\n]*)`", page.read_text())}
    whole = [command for command in commands if not re.search(r"\[|\.\.\.|^run\b|^remote v1|^init$", command)]

    assert len(whole) > 10
    for command in whole:
        needs_more = command in ("build", "explain", "audit")
        make_parser().parse_args([*command.split(), *["mypkg"] * needs_more])
