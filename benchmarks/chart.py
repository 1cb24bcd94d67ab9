"""Draws docs/speed.svg from the ratios that torch_load, cuda_load, portable and remote last measured."""

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.common import REPOSITORY, read_ratios

# The label, and the heading and row that give its figure.
BARS = {
    "torchsort: first build": ("torchsort", "first build, every cache empty"),
    "torchsort: rebuild": ("torchsort", "rebuild after an edit, headers precompiled"),
    "torchsort: new process, built before": ("torchsort", "new process: import the loader and load"),
    "torchsort's .cu: first build": ("torchsort's .cu", "first build for one GPU"),
    "torchsort's .cu: rebuild with nvcc": ("torchsort's .cu", "rebuild after an edit to a kernel"),
    "torchsort's .cu: rebuild with clang": ("torchsort's .cu", "the edit to a kernel, with clang"),
    "portable operator: first build": ("source to first result, caches empty", "torch's load"),
    "torchsort: cold node, remote hit": ("torchsort's kernel on a cold node", "import the loader and load"),
}


def draw(path):
    measured = read_ratios()
    ratios = [measured[title][row] for title, row in BARS.values()]
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        list(BARS), [ratio - 1 for ratio in ratios], left=1, height=0.62, color="#c2571a", log=True
    )
    axes.bar_label(
        bars, [f"{ratio:.{int(ratio < 10)}f}\N{MULTIPLICATION SIGN}" for ratio in ratios], padding=4
    )
    axes.set(xlim=(1, max(ratios) * 2), xlabel="times faster than torch.utils.cpp_extension.load (log scale)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opkiln"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(REPOSITORY / "docs/speed.svg")
