"""What docs/architecture.md promises beyond the order of imports, which import-linter holds."""

import re

import pytest

from opkiln._base.namedtuple import NamedTuple
from tests.support import REPOSITORY

SOURCE = REPOSITORY / "src/opkiln"


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        # compat copies torch's builder, and the audit advises on flags.
        (r"\bnvcc\b", ("_gpu/cuda/", "compat/", "_audit/wording.py")),
        # The audit models glibc's dynamic linker, and flags.py reads what users have typed.
        (
            r"\bELF\b|ElfFile|-Wl,|-Xlinker",
            (
                "_platform/linux/",
                "_platform/__init__.py",
                "_platform/cross.py",
                "_audit/",
                "_toolchain/flags.py",
            ),
        ),
        (r"(?m)^ *(import|from) torch\b", ("_frameworks/torch/", "_portable/bindings/torch/", "compat/")),
        (r"(?<![\w.])torch(\.\w+)*\._(?!_)|forward_ad\._", ("_frameworks/torch/private.py",)),
    ],
)
def test_a_word_stays_in_its_folders(pattern, homes):
    found = [
        str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text())
    ]

    assert found and [path for path in found if not path.startswith(homes)] == []


def test_torch_has_each_private_name_and_a_missing_one_is_explained(monkeypatch):
    import opkiln
    from opkiln._frameworks.torch import private

    assert all(getattr(private, name) is not None for name in private.NAMES)
    assert private.is_in_forward_mode() is False
    monkeypatch.setitem(private.NAMES, "gone", "_C._gone")
    with pytest.raises(opkiln.UnavailableError, match=r"has no torch\._C\._gone\. Upgrade opkiln"):
        _ = private.gone


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"c": 3}), ((1,), {"a": 1})])
def test_a_named_tuple_takes_each_field_once_and_nothing_else(values, named):
    class Pair(NamedTuple):
        a: int
        b: int = 2

    assert Pair(1) == Pair(b=2, a=1) == Pair(0)._replace(a=1) == (1, 2)
    with pytest.raises(TypeError):
        Pair(*values, **named)
