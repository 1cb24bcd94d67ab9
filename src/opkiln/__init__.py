"""Build, cache, load and register native operators."""

from opkiln._base.errors import BuildError, DeclarationError, LoadError, OpkilnError, UnavailableError
from opkiln._extension import Extension, get_include, load, load_inline

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "DeclarationError",
    "Extension",
    "LoadError",
    "OpkilnError",
    "UnavailableError",
    "get_include",
    "load",
    "load_inline",
]
