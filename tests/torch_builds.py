"""Marks for the tests that need a certain build of torch. CI has the CPU build of 2.13, and so runs them all."""

import pytest

from opkiln._frameworks.torch import Adapter

_CUDA = Adapter().cuda_version
needs_cpu_build = pytest.mark.skipif(bool(_CUDA), reason="this torch has CUDA")

needs_torch_2_13 = pytest.mark.skipif(
    Adapter().facts["torch"] != "2.13.0", reason="it states facts about torch 2.13"
)
