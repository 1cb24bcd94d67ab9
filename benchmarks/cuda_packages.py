"""Real CUDA packages under `opkiln run`, whole, beside torch's builder on a sample of their sources."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from benchmarks.common import environment, heading, show
from tests import corpus
from tests.cuda_packages import PROGRAMS
from tests.support import write

SAMPLES = {
    "fused_adam": ("multi_tensor_adam.cu", "fused_adam_frontend.cpp"),
    "gsplat": ("AdamCUDA.cu", "RasterizeToPixels3DGSFwd.cu", "Adam.cpp"),
    "torch-cluster": ("knn_cuda.cu", "knn_cpu.cpp"),
}
# It notes each compile's processor time. With ONLY set, it makes an empty object of any other source,
# and links nothing.
WRAPPER = """
    #!{python} -IS
    import os, sys
    words = sys.argv[1:]
    sources = [os.path.basename(word) for word in words if word.endswith((".cu", ".cpp")) and "-o" in words]
    is_timed = sources and "-c" in words and "tmpxft" not in str(words) and "cudafe" not in str(words)
    if "ONLY" in os.environ and "-shared" in words:
        sys.exit(open(words[words.index("-o") + 1], "w").close())
    if not is_timed:
        os.execvp({real!r}, [{real!r}, *words])
    if sources[0] not in os.environ.get("ONLY", sources[0]).split():
        os.execvp("cc", ["cc", "-c", "-xc", os.devnull, "-o", words[words.index("-o") + 1]])
    _, status, usage = os.wait4(os.posix_spawnp({real!r}, [{real!r}, *words], os.environ), 0)
    print(sources[0], usage.ru_utime + usage.ru_stime, file=open({log!r}, "a"))
    sys.exit(bool(status))
"""
OWN_TIME = "import time; start = time.process_time()\n{}\nprint(time.process_time() - start)"


def build(name, command, **extra):
    """Returns the run, its seconds, and the processor seconds of each source."""
    with tempfile.TemporaryDirectory() as scratch:
        folders, program = PROGRAMS[name](Path(scratch))
        wheels, log = corpus.cuda_torch() / "nvidia/cu13", Path(scratch, "log")
        for path, real in (("c++", "g++"), ("cuda/bin/nvcc", f"{wheels}/bin/nvcc")):
            write(Path(scratch, path), WRAPPER.format(python=sys.executable, real=real, log=str(log))).chmod(
                0o755
            )
        Path(scratch, "cuda/include").symlink_to(wheels / "include")
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, (*folders, corpus.cuda_torch()))),
            "TORCH_CUDA_ARCH_LIST": "8.0",
            "CUDA_HOME": f"{scratch}/cuda",
            "CXX": f"{scratch}/c++",
        }
        argv = [
            sys.executable,
            *command,
            "-c",
            "import torch.utils.cpp_extension\n" + OWN_TIME.format(textwrap.dedent(program)),
        ]
        start = time.perf_counter()
        done = subprocess.run(
            argv, env=environment(scratch, **variables, **extra), capture_output=True, text=True
        )
        rows = (
            [line.split() for line in log.read_text().splitlines()] if log.exists() else sys.exit(done.stderr)
        )
        return done, time.perf_counter() - start, [(source, float(seconds)) for source, seconds in rows]


if __name__ == "__main__":
    for name in sys.argv[1:] or PROGRAMS:
        done, seconds, ours = build(name, ["-m", "opkiln", "run"])
        if done.returncode or "left to torch" in done.stderr:
            sys.exit(done.stderr)
        print(*(line for line in done.stderr.splitlines() if " again unsliced" in line), sep="\n")
        theirs = dict(build(name, [], ONLY=" ".join(SAMPLES[name]))[2])  # this fails, after its compiles
        heading(name, "torch")
        for source in SAMPLES[name]:
            show(source, "s", theirs[source], sum(time for each, time in ours if each == source), 1)
        compiling, python = sum(time for _, time in ours), float(done.stdout.split()[-1])
        print(
            f"  whole: {seconds:.0f} s; {len(ours)} compiles take {compiling:.0f} s, and Python {python:.1f} s",
            flush=True,
        )
