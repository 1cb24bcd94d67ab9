"""`make docs` writes the reference's tables of fields and settings, and the JSON schema of opkiln.toml."""

import json
import re

from opkiln._base.settings import VARIABLES
from opkiln._spec.architectures import CPU_LEVELS
from opkiln._spec.fields import FIELDS
from opkiln._spec.toml import FORMAT
from tests.support import REPOSITORY

REFERENCE, SCHEMA = REPOSITORY / "docs/reference.md", REPOSITORY / "docs/opkiln.schema.json"


def reference():
    tables = {
        "| field | meaning |": [f"| `{name}` | {field.meaning} |" for name, field in FIELDS.items()],
        "| variable | default | meaning |": [
            f"| `{name}` | {variable.shown_default} | {variable.meaning} |"
            for name, variable in VARIABLES.items()
        ],
    }
    text = REFERENCE.read_text()
    for heading, rows in tables.items():
        old = re.search(rf"{re.escape(heading)}\n.*\n((?:\|.*\n)+)", text)
        text = text[: old.start(1)] + "".join(f"{row}\n" for row in rows) + text[old.end(1) :]
    return text


def schema():
    def table(properties, **more):
        return {"type": "object", "properties": properties, "additionalProperties": False, **more}

    def tables_of(kind):
        return {
            "type": "object",
            "propertyNames": {"pattern": "^[A-Za-z0-9_]+$"},
            "additionalProperties": kind,
        }

    fields = {
        spelling: {"$ref": f"#/definitions/{name}"}
        for name in FIELDS
        for spelling in (name, name.replace("_", "-"))
    }
    extension = table(
        fields | {"specializations": tables_of(table(fields))},
        required=["framework"],
        anyOf=[{"required": [name]} for name in ("sources", "cmake", "library")],
    )
    top = {
        "format": {"const": FORMAT},
        "conflicts": {"type": "array", "items": {"type": "string"}},
        "extensions": tables_of(extension),
    }
    definitions = {
        name: {
            "description": re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", field.meaning.partition(" See [")[0]),
            **field.json_schema,
        }
        for name, field in FIELDS.items()
    }
    definitions["cpu_variants"]["items"] = {"enum": list(CPU_LEVELS)}
    document = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "opkiln.toml"}
    return (
        json.dumps(document | table(top, required=["extensions"], definitions=definitions), indent=1) + "\n"
    )


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    SCHEMA.write_text(schema())
