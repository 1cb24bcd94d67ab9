import contextlib
import json
import os
import shutil
from collections import Counter

import pytest

from tests.support import REPOSITORY, Project

_AMBIENT = ("OPKILN_", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "MAX_JOBS", "TORCH_EXTENSIONS_DIR")
_DURATIONS = REPOSITORY / "tests/durations.json"
_QUICK_SECONDS = 0.7
_measured = Counter()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that are new, or recorded as quick")
    parser.addoption("--record-durations", action="store_true", help=f"write {_DURATIONS.name}")


def pytest_collection_modifyitems(config, items):
    """The slow files start first, so that no worker is left alone with one at the end."""
    recorded = json.loads(_DURATIONS.read_text())
    if config.option.quick:
        items[:] = [
            item
            for item in items
            if recorded.get(_file_of(item), {}).get(item.originalname, 0) <= _QUICK_SECONDS
            and "shared_project" not in item.fixturenames
        ]
    items.sort(key=lambda item: -sum(recorded.get(_file_of(item), {}).values()))


def pytest_runtest_logreport(report):
    _measured[report.nodeid.partition("[")[0]] += report.duration


def pytest_sessionfinish(session):
    if session.config.option.record_durations and not hasattr(session.config, "workerinput"):
        files = {}
        for name, seconds in _measured.items():
            file, _, function = name.partition("::")
            files.setdefault(file, {})[function] = round(seconds, 1)
        _DURATIONS.write_text(json.dumps(files, indent=1, sort_keys=True) + "\n")


def _file_of(item):
    return item.nodeid.partition("::")[0]


@contextlib.contextmanager
def _isolated(folder):
    project = Project(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_AMBIENT)]:
            patch.delenv(name)
        for name, value in project.environment.items():
            patch.setenv(name, value)
        yield project
    shutil.rmtree(project.cache / "v1" / "headers", ignore_errors=True)  # hundreds of megabytes each


@pytest.fixture
def project(tmp_path):
    with _isolated(tmp_path) as project:
        yield project


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For the tests of one file that share slow compiles."""
    with _isolated(tmp_path_factory.mktemp("shared")) as project:
        yield project
