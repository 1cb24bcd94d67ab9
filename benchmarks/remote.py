"""A cold node with a remote hit beside torch's loader, and what a cold fleet asks of the store. Needs SeaweedFS.

python -m benchmarks.remote [hit] [fleets]
"""

import collections
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import environment, heading, measure, show
from benchmarks.torch_load import CASES, program
from tests import corpus
from tests.servers import Relay, s3_server

HIT_RUNS = 5
FLEETS = (4, 16, 64)
BUILD_SECONDS = 30
# The processes start their loads together, as the ranks of a job do.
CLIENT = """
import obstore.store, sys, opkiln
print(flush=True)
sys.stdin.read()
assert opkiln.load("answer", "answer.c", framework="ctypes").answer() == 42
"""


def hit(scratch, server, relay):
    root, case = corpus.sources("torchsort", copy_to=scratch / "project"), CASES["torchsort"]
    variables = server.variables(port=relay.port)
    measure(program(case, "opkiln", False), scratch, root, OPKILN_REMOTE_PUSH="1", **variables)
    times = []
    for _ in range(HIT_RUNS):
        shutil.rmtree(scratch / "opkiln")
        relay.taken()
        times.append(
            measure(program(case, "opkiln", False), scratch, root, OPKILN_JIT="0", **variables)["seconds"]
        )
    heading("torchsort's kernel on a cold node", "torch")
    peer = measure(program(case, "torch", False), scratch, root)["seconds"]
    show("import the loader and load", "s", peer, statistics.median(times), 30)
    print(f"  requests: {', '.join(relay.taken())}")


def fleet(scratch, relay, size, variables):
    """Gives the compiles and the requests of `size` nodes, each with an empty cache."""
    compiles = scratch / "compiles"
    compiles.write_text("")
    compiler = scratch / "cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) echo >> {compiles}; sleep {BUILD_SECONDS};; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    (scratch / "answer.c").write_text("int answer(void) { return 42; }")
    nodes = [
        subprocess.Popen(
            [sys.executable, "-c", CLIENT],
            cwd=scratch,
            env=environment(
                scratch, OPKILN_CACHE_DIR=tempfile.mkdtemp(dir=scratch), CC=str(compiler), **variables
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for _ in range(size)
    ]
    for node in nodes:
        node.stdout.readline()
    relay.taken()
    for node in nodes:
        node.stdin.close()
    if any(node.wait() for node in nodes):
        sys.exit("a node failed")
    return len(compiles.read_text()), collections.Counter(relay.taken())


def main(scratch):
    (scratch / "s3").mkdir()
    with s3_server(scratch / "s3") as server, Relay(server.port) as relay:
        server.await_writes()
        parts = sys.argv[1:] or ["hit", "fleets"]
        if "hit" in parts:
            hit(scratch, server, relay)
        for size in FLEETS if "fleets" in parts else ():
            variables = server.variables(port=relay.port) | {"OPKILN_REMOTE_PUSH": "1"}
            for remote in ("empty", "filled"):
                compiles, requests = fleet(scratch, relay, size, variables)
                each = requests.total() / size
                print(
                    f"  {size:>3} nodes, remote {remote}: {compiles} compile(s), {each:.1f} requests each",
                    dict(requests),
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
