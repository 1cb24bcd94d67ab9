"""GPUs. `protocols.py` says what a vendor supplies, and `cuda` is the only vendor."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opkiln._gpu.protocols import Vendor


def vendor() -> Vendor:
    from opkiln._gpu import cuda

    return cuda
