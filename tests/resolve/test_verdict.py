"""The verdict on fitness, for machines that are made up."""

import pytest

from opkiln._gpu.cuda.fitness import CudaGpus
from opkiln._resolve.verdict import TO_LOAD, Host, Need, incompatibilities

RECORD = {
    "machine": "x86_64", "facts": {"torch": "2.13.0", "ABI": ">=2"}, "python": "cpython-311", "glibc": "2.28",
    "cpu": ["avx2"], "libstdcxx": ["GLIBCXX_3.4.30", "symbol"], "preloads": [], "needs": ["core.so"],
    "framework": "torch", "cuda": {"toolkit": "13.0", "asked": [], "codes": ["sm_80"]},
}  # fmt: skip
HOST = Host(
    {"torch": "2.13.0", "ABI": ">=3"}, "x86_64", "cpython-311", "2.36", ["avx2"], CudaGpus(((8, 6),), (13, 0))
)
MIXED = CudaGpus(((8, 0), (9, 0)), None)


@pytest.mark.parametrize(
    ("need", "host", "reason"),
    [
        (TO_LOAD, {}, None),
        (TO_LOAD, {"machine": "aarch64"}, "built for x86_64"),
        (TO_LOAD, {"facts": {"torch": "2.14.1", "ABI": ">=2"}}, "but 2.14.1 is installed"),
        (TO_LOAD, {"facts": {"torch": "2.13.0", "ABI": ">=1"}}, "built for ABI 2"),
        (TO_LOAD, {"python": "cpython-313"}, "this Python is cpython-313"),
        (TO_LOAD, {"glibc": "2.17"}, "needs glibc 2.28"),
        (TO_LOAD, {"cpu": []}, "uses avx2"),
        (Need(checks_cpu=False), {"cpu": []}, None),
        (TO_LOAD, {"has_cxx_runtime": False}, "needs GLIBCXX_3.4.30"),
        (TO_LOAD, {"gpus": CudaGpus((), None)}, None),
        (TO_LOAD, {"gpus": CudaGpus(((8, 0),), (12, 8))}, "driver supports only 12.8"),
        (TO_LOAD, {"gpus": MIXED}, None),
        (Need(on_every_gpu=True), {"gpus": MIXED}, "runs on this sm_90"),
        (Need(codes=["sm_80", "sm_90"]), {}, "sm_90 is asked for"),
        (Need(codes=["sm_80"], only_those_codes=True), {}, "built for other GPUs"),
        (Need(serves_later_gpus=True), {}, "no PTX"),
        (Need(linked_to=["core.so"]), {}, None),
        (Need(linked_to=["newer.so"]), {}, "another build"),
    ],
)
def test_each_difference_gives_its_own_reason(need, host, reason):
    reasons = incompatibilities(RECORD, need, HOST._replace(**host))

    assert [reason in each for each in reasons] == [True] if reason else reasons == []
