"""Audits each shared library of a wheel, as if the wheel were installed here."""

from __future__ import annotations

import os
import re
import shutil
import sysconfig
import tempfile
import zipfile
import zlib
from collections.abc import Sequence

from opkiln import _host
from opkiln._audit import library
from opkiln._audit.environment import LIBRARY_NAME, Environment
from opkiln._audit.findings import AuditError, Finding, Report
from opkiln._audit.scope import Unpacked
from opkiln._host.elf import BrokenElfError, ElfError, ElfFile

_SIZE_LIMIT = 4 * 2**30
"""Of the wheel, and of its libraries once unpacked."""
_INSTALLED_AT_THE_TOP = re.compile(r"^[^/]+\.data/(platlib|purelib)/")


def audit(path: str, environment: Environment) -> Report:
    with tempfile.TemporaryDirectory(prefix="opkiln-audit-") as scratch:
        root = os.path.realpath(scratch)
        wheel = Unpacked(root, _native(path, root, _unpack(path, root)), sysconfig.get_path("platlib"))
        reports = []
        for member in wheel.libraries:
            try:
                with environment:
                    reports.append(library.audit(member, environment, wheel))
            except ElfError as error:
                raise library.unreadable(_label(path, root, member), error) from None

    def inside(text: str) -> str:
        return text.replace(f"{root}/", "").replace(root, ".")

    def merged(findings: list[Finding]) -> list[Finding]:
        """A library's fault is found again with each that needs it."""
        renamed = (
            f._replace(user=inside(f.user), holder=inside(f.holder), others=tuple(map(inside, f.others)),
                       detail=inside(f.detail))
            for f in findings
        )  # fmt: skip
        return list({(f.verdict, f.subject, f.user): f for f in renamed}.values())

    return Report(
        list(map(inside, wheel.libraries)),
        merged([finding for report in reports for finding in report.problems]),
        merged([finding for report in reports for finding in report.warnings]),
        sorted({name for report in reports for name in report.frameworks}),
    )


def _unpack(path: str, root: str) -> list[str]:
    """Only the libraries, as plain files. zipfile yields no more bytes than a member declares."""
    targets = []
    try:
        _require_within_limit(path, os.path.getsize(path), "is")
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if LIBRARY_NAME.search(member.filename)]
            _require_within_limit(path, sum(member.file_size for member in members), "unpacks to")
            for member in members:
                target = os.path.normpath(os.path.join(root, _INSTALLED_AT_THE_TOP.sub("", member.filename)))
                if not target.startswith(f"{root}/"):
                    raise AuditError(
                        f"{path} has a file outside its folder, {member.filename!r}. Do not install it."
                    )
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with archive.open(member) as source, open(target, "wb") as copy:
                    shutil.copyfileobj(source, copy, 2**20)
                targets.append(target)
    except AuditError:
        raise
    # zipfile raises RuntimeError for encryption and for a compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise AuditError(
            f"{path} is truncated or not a wheel ({error}). Download or build it again."
        ) from None
    except OSError as error:
        raise AuditError(
            f"cannot unpack {path} ({error.strerror or error}). Check that file, and the space in TMPDIR."
        ) from None
    return sorted(set(targets))


def _require_within_limit(path: str, size: int, verb: str) -> None:
    if size > _SIZE_LIMIT:
        raise AuditError(
            f"{path} {verb} {size / 2**30:.1f} GiB, past the limit of {_SIZE_LIMIT // 2**30} GiB. "
            "Unpack it yourself, and audit its libraries one by one."
        )


def _native(path: str, root: str, members: Sequence[str]) -> list[str]:
    """A wheel may carry linker scripts, and libraries for other machines beside those for this one."""
    native, foreign = [], []
    for member in members:
        try:
            with ElfFile(member) as file:
                if file.machine != _host.machine():
                    foreign.append(member)
                elif file.is_library():
                    native.append(member)
        except BrokenElfError as error:
            raise library.unreadable(_label(path, root, member), error) from None
        except ElfError:
            foreign.append(member)
    if foreign and not native:
        library.require_library(foreign[0], _label(path, root, foreign[0]))
    return native


def _label(path: str, root: str, member: str) -> str:
    return f"{os.path.relpath(member, root)} in {path}"
