"""The header that marks what an extension with `public_headers` exports."""

from __future__ import annotations


def export_header(name: str) -> tuple[str, str]:
    """Returns the header's file name and text."""
    return (
        f"{name}_export.h",
        f'#pragma once\n#define {name.upper()}_API __attribute__((visibility("default")))\n',
    )
