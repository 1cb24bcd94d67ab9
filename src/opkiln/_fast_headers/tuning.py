"""Trades the memory that lean headers save for time. The compiler's output is the same."""

# gcc first collects garbage at twice this many KiB: above what lean headers take, below what stock ones do.
GCC_FLAGS = ("--param", "ggc-min-heapsize=720000", "-pipe")
# Fewer page faults and fewer calls for memory.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=268435456"}


def for_family(family: str) -> tuple[tuple[str, ...], dict[str, str]]:
    return GCC_FLAGS if family == "gcc" else (), ENVIRONMENT
