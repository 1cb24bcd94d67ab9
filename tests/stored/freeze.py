"""`python -m tests.stored.freeze COMMIT` stores, in a folder named after it, what that release writes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
PRINT_KEYS = """
import json, sys
from opkiln._base.settings import read_settings
from opkiln._target import Target
from tests.stored.declarations import extensions
declared = extensions(sys.argv[1])
print(json.dumps({name: Target(declared[name]._handle.request, read_settings()).key for name in ("core", "full", "sibling")}))
"""
_PICKLE = """
import pickle, sys, opkiln
from tests.stored.declarations import ROOT, extensions
from_file = opkiln.Extension.from_file(sys.argv[1], "answer")
def moved(request):
    package = request.package._replace(file=f"{ROOT}/opkiln.toml")
    return request._replace(root=ROOT, package=package, depends=tuple(map(moved, request.depends)))
from_file._handle.request = moved(from_file._handle.request)
with open(sys.argv[2], "wb") as file:
    pickle.dump(extensions() | {"from file": from_file, "ops": extensions()["core"].ops}, file)
"""


def sources_of(commit, folder):
    """A folder for PYTHONPATH."""
    archive = subprocess.run(
        ["git", "archive", commit, "src"], cwd=REPOSITORY, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder, "src")


def freeze(commit, scratch):
    target, project = HERE / commit, shutil.copytree(HERE / "project", scratch / "project")
    target.mkdir()
    environment = {
        "PATH": "/usr/bin",
        "PYTHONPATH": os.pathsep.join(map(str, (sources_of(commit, scratch), REPOSITORY))),
        "OPKILN_CACHE_DIR": str(scratch / "cache"),
    }

    def run(*words, **more):
        argv = [sys.executable, "-B", *words]
        return subprocess.run(
            argv, cwd=project, env=environment | more, stdout=subprocess.PIPE, check=True
        ).stdout

    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", scratch / "key"], check=True)
    subprocess.run(
        ["openssl", "pkey", "-pubout", "-in", scratch / "key", "-out", target / "signer.pub"], check=True
    )
    run("-m", "opkiln", "build", ".", "answer", "answer_more")
    shutil.copytree(scratch / "cache", target / "cache")
    run(
        "-m",
        "opkiln",
        "cache",
        "push",
        OPKILN_REMOTE=str(target / "remote"),
        OPKILN_SIGNING_KEY=str(scratch / "key"),
    )
    run("-m", "hatchling", "build", "-t", "wheel", "-d", target, OPKILN_PREBUILD="all")
    run("-c", _PICKLE, "src/kept", target / "extensions.pickle")
    keys = json.loads(run("-c", PRINT_KEYS, project / "src/kept"))
    (target / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        freeze(sys.argv[1], Path(folder))
