"""The reference lists what exists, and links lead somewhere."""

import ast
import json
import re
import tomllib

import jsonschema

import opkiln
from opkiln._cli import make_parser
from opkiln._spec.fields import FIELDS
from tests.manual import generate
from tests.support import REPOSITORY


def listed(section):
    text = (REPOSITORY / "docs/reference.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return set(re.findall(r"(?m)^\| `([\w.]+)", text))


def test_the_generated_tables_and_schema_are_current():
    """`make docs` mends a failure."""
    assert generate.REFERENCE.read_text() == generate.reference()
    assert generate.SCHEMA.read_text() == generate.schema()


def test_type_checkers_know_every_field():
    tree = ast.parse((REPOSITORY / "src/opkiln/_extension.py").read_text())
    typed = next(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == "Fields")

    assert {"sources", *(line.target.id for line in typed.body)} == set(FIELDS)


def test_the_schema_takes_the_manuals_declarations_and_refuses_mistakes():
    validator = jsonschema.Draft7Validator(json.loads(generate.SCHEMA.read_text()))
    pages = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md"))
    texts = [text for text in re.findall(r"(?s)```toml\n(.*?)```", pages) if "framework = " in text]
    texts += [path.read_text() for path in (REPOSITORY / "tests").rglob("opkiln.toml")]

    assert len(texts) > 3 and all(validator.is_valid(tomllib.loads(text)) for text in texts)
    for line in (
        "sorces = []",
        "openmp = 1",
        "cflags = '-O2'",
        "cuda = true",
        "specializations.a.x = 1",
        "cpu_variants = ['avx9']",
        "cmake.sourcedir = '.'",
    ):
        assert not validator.is_valid(
            tomllib.loads(f"[extensions.a]\nframework = 'jax'\nsources = 'a.c'\n{line}")
        ), line


def test_the_reference_has_every_setting_command_and_name():
    sources = "".join(path.read_text() for path in (REPOSITORY / "src").rglob("*.py"))
    members = {name for name in dir(opkiln.Extension("a", "a.c", framework="ctypes")) if name[0] != "_"}

    assert not re.findall(r'environ\.get\(\s*"OPKILN_(?!REMOTE"|LAUNCHER")', sources)
    assert listed("Commands") == set(re.findall(r"(?m)^    (\w+) ", make_parser().format_help()))
    assert {name.rpartition(".")[2] for name in listed("Python") | listed("Errors")} | {"OpkilnError"} == {
        *opkiln.__all__,
        *members,
    }


def test_every_link_leads_to_a_file_and_heading():
    for page in (*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").glob("*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "code", page.read_text())
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                page,
                anchor,
            )


def test_the_architecture_names_functions_and_files_that_exist():
    text, source = (REPOSITORY / "docs/architecture.md").read_text(), REPOSITORY / "src/opkiln"
    functions = re.findall(r"`(?:\w+\.)?(\w+)` in\s+`(_[\w/]+\.py)`", text)

    assert len(functions) > 9
    for name, path in functions:
        assert re.search(rf"(def|class) {name}\b|\n{name} =", (source / path).read_text()), name
    for path in re.findall(r"`(_\w+/[a-z_/.]*)`", text):
        assert (source / path).exists(), path
