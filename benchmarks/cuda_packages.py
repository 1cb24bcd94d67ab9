"""Real packages, whole and unchanged, with torch's builder and under `opkiln run`.

python -m benchmarks.cuda_packages [PACKAGE...]
"""

import compileall
import sys

from benchmarks.common import heading, show
from tests.corpus import cuda_torch
from tests.cuda_packages import PROGRAMS, build, contents_by_torch

if __name__ == "__main__":
    compileall.compile_dir(cuda_torch() / "torch", quiet=2, workers=0)  # or the first build would pay for it
    for name in sys.argv[1:] or PROGRAMS:
        theirs = build(name)
        contents_by_torch(name, theirs)  # saves `make corpus` the same build
        ours = build(name, "-m", "opkiln", "run")
        heading(f"{name}, whole", "torch")
        show("first build, every cache empty", "s", theirs.seconds, ours.seconds, 3)
        show("its processor time", "s", theirs.processor_seconds, ours.processor_seconds, 3)
        kernels = sum(line.startswith("kernel ") for line in ours.contents)
        print(
            f"  {kernels} kernels and {len(ours.contents) - kernels} symbols, of which these differ:", end=" "
        )
        print(sorted(theirs.contents ^ ours.contents) or "none", flush=True)
        print(*(line for line in ours.said.splitlines() if " again " in line or "left to" in line), sep="\n")
