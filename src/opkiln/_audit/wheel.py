"""Audits each shared library of a wheel, as if the wheel were installed here."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES

from opkiln import _platform
from opkiln._audit import library, tags
from opkiln._audit.environment import LIBRARY_NAME, Environment
from opkiln._audit.findings import AuditError, Finding, Report
from opkiln._audit.scope import Unpacked
from opkiln._platform.binary import BinaryError, BrokenBinaryError
from opkiln._platform.linux.elf import ElfFile

_SIZE_LIMIT = 4 * 2**30
"""Of the wheel, and of its files once unpacked."""
_INSTALLED_AT_THE_TOP = re.compile(r"^[^/]+\.data/(platlib|purelib)/")
_TAG = r"[\w.]+-[\w.]+-[\w.]+"
_FOR_ANOTHER_SYSTEM = (".pyd", ".dll", ".dylib")
# ELF, Windows, and Mach-O of one or several architectures.
_BINARY_STARTS = (b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_LINKER_SCRIPT = re.compile(rb"\b(INPUT|GROUP)\s*\(")
_BLOCK = 2**20


def audit(path: str, environment: Environment) -> Report:
    """Reports whether the wheel's tags fit this machine, and whether each of its libraries would load."""
    with unpacked(path) as (wheel, stated):
        root, reports = wheel.root, []
        for member in wheel.libraries:
            try:
                with environment:
                    reports.append(library.audit(member, environment, wheel))
            except BinaryError as error:
                raise library.unreadable(_label(path, root, member), error) from None

    def inside(text: str) -> str:
        return text.replace(f"{root}/", "").replace(root, ".")

    def merged(findings: list[Finding]) -> list[Finding]:
        """Makes paths relative to the wheel, and drops the repeats of a fault that several libraries meet."""
        renamed = (
            f._replace(user=inside(f.user), holder=inside(f.holder), others=tuple(map(inside, f.others)),
                       detail=inside(f.detail))
            for f in findings
        )  # fmt: skip
        return list({(f.verdict, f.subject, f.user): f for f in renamed}.values())

    # An installer goes by the file's name.
    named = re.fullmatch(rf"[^-]+-[^-]+(?:-\d[^-]*)?-({_TAG})\.whl", os.path.basename(path))
    unfit = tags.objections(os.path.basename(path), [named[1]] if named else stated)
    return Report(
        list(map(inside, wheel.libraries)),
        unfit + merged([finding for report in reports for finding in report.problems]),
        merged([finding for report in reports for finding in report.warnings]),
        sorted({name for report in reports for name in report.frameworks}),
        [each._replace(file=inside(each.file)) for report in reports for each in report.stability],
    )


@contextlib.contextmanager
def unpacked(path: str) -> Iterator[tuple[Unpacked, list[str]]]:
    """Gives a wheel's libraries for this machine, as files, and the tags that it states."""
    with tempfile.TemporaryDirectory(prefix="opkiln-audit-") as scratch:
        root = os.path.realpath(scratch)
        members, stated = _unpack(path, root)
        yield Unpacked(root, _native(path, root, members), sysconfig.get_path("platlib")), stated


def _unpack(path: str, root: str) -> tuple[list[str], list[str]]:
    """Unpacks the libraries as plain files, and returns them and WHEEL's tags. The rest is only checksummed."""
    targets, stated = [], []
    try:
        _require_within_limit(path, os.path.getsize(path), "is")
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if not members:
                raise zipfile.BadZipFile("it has no files")
            # zipfile yields no more bytes than a member declares.
            _require_within_limit(path, sum(member.file_size for member in members), "unpacks to")
            for member in members:
                name = member.filename
                target = os.path.normpath(os.path.join(root, _INSTALLED_AT_THE_TOP.sub("", name)))
                if not f"{target}/".startswith(f"{root}/") or not name.isprintable():
                    fault = "outside its folder" if name.isprintable() else "with an unprintable name"
                    raise AuditError(f"{path} has a file {fault}, {name!r}. Do not install it.")
                is_library = LIBRARY_NAME.search(name) or name.lower().endswith(_FOR_ANOTHER_SYSTEM)
                if is_kept := is_library or name.endswith("/prebuilt.json"):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    targets += [target] if is_library else []
                with archive.open(member) as source, open(target if is_kept else os.devnull, "wb") as copy:
                    while block := source.read(_BLOCK):
                        copy.write(block)
                        if re.fullmatch(r"[^/]+\.dist-info/WHEEL", name):
                            stated += re.findall(rf"(?m)^Tag: *({_TAG})", block.decode(errors="replace"))
    except AuditError:
        raise
    except Exception as error:  # each decompressor has exceptions of its own, and bzip2's is an OSError
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise AuditError(
                f"cannot unpack {path} ({error.strerror}). Check that file, and the space in TMPDIR."
            ) from None
        raise AuditError(
            f"{path} is truncated or not a wheel ({error}). Download or build it again."
        ) from None
    return sorted(set(targets)), stated


def _require_within_limit(path: str, size: int, verb: str) -> None:
    if size > _SIZE_LIMIT:
        raise AuditError(
            f"{path} {verb} {size / 2**30:.1f} GiB, past the limit of {_SIZE_LIMIT // 2**30} GiB. "
            "Unpack it yourself, and audit its libraries one by one."
        )


def _native(path: str, root: str, members: Sequence[str]) -> list[str]:
    """Returns the libraries for this machine. A wheel may also carry linker scripts and other machines' ones."""
    native, foreign = list[str](), list[str]()
    for member in members:
        try:
            with ElfFile(member) as file:
                (native if file.machine == _platform.machine() and file.is_library() else foreign).append(
                    member
                )
        except BrokenBinaryError as error:
            raise library.unreadable(_label(path, root, member), error) from None
        except BinaryError:
            _refuse_placeholder(member, _label(path, root, member))
            foreign.append(member)
    for member in foreign:
        if not native or member.endswith(EXTENSION_SUFFIXES[0]):
            library.require_library(member, _label(path, root, member))
    return native


def _refuse_placeholder(member: str, label: str) -> None:
    """Refuses a file that has a library's name, and is neither a binary of any system nor a linker script."""
    with open(member, "rb") as file:
        start = file.read(4096)
    if start.startswith(b"version https://git-lfs"):
        raise AuditError(f"{label} is a Git LFS pointer. Run `git lfs pull`, and build the wheel again.")
    is_known = start.startswith(_BINARY_STARTS) or _LINKER_SCRIPT.search(start)
    if not is_known and re.search(r"\.so(\.\d+)*$", member):
        raise AuditError(f"{label} is {'not a library' if start else 'empty'}. Download or build it again.")


def _label(path: str, root: str, member: str) -> str:
    return f"{os.path.relpath(member, root)} in {path}"
