import contextlib
import os
import shutil

import pytest

from tests.support import Project

_AMBIENT = ("OPKILN_", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "MAX_JOBS", "TORCH_EXTENSIONS_DIR")
_SLOWEST_FILES = (
    "cuda_torch",
    "precompiled_headers",
    "lean_headers",
    "corpus",
    "cuda",
    "manual",
    "remote",
    "torch_registration",
)


def pytest_collection_modifyitems(items):
    """The slow files start first, so that no worker is left alone with one at the end."""
    order = {f"test_{name}": index for index, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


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
