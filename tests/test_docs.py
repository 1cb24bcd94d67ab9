"""The reference lists what exists, and links lead somewhere."""

import re

import opkiln
from opkiln._cli import make_parser
from opkiln._spec.fields import FIELDS
from tests.support import REPOSITORY


def listed(section):
    text = (REPOSITORY / "docs/reference.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return set(re.findall(r"(?m)^\| `([\w.]+)", text))


def test_the_reference_has_every_field_setting_command_and_name():
    sources = "".join(path.read_text() for path in (REPOSITORY / "src").rglob("*.py"))
    members = {name for name in dir(opkiln.Extension("a", "a.c", framework="ctypes")) if name[0] != "_"}

    assert listed("Fields") == set(FIELDS)
    assert listed("Settings") == set(
        re.findall(r'(?:_read|_switch|environ\.get)\(\s*"(OPKILN_\w+)"', sources)
    )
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
