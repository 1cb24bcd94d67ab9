"""The visible GPUs, read through NVML. It makes no CUDA context, so the process may still fork."""

from __future__ import annotations

import ctypes
import functools
import os

Capability = tuple[int, int]


def visible() -> tuple[Capability, ...]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return ()
    devices = _query_driver()[0]
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # NVML counts by bus, and CUDA by default from the fastest, which the capability approximates.
        devices = sorted(devices, key=lambda device: device[1], reverse=True)
    if chosen is None:
        return tuple(capability for _, capability in devices)
    found: list[Capability] = []
    for word in map(str.strip, chosen.split(",")):
        if not (matches := _named_by(word, devices)):  # CUDA ignores all that follows a wrong entry
            break
        found += matches
    return tuple(found)


def driver() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the driver supports, or None where that is not known."""
    # With NVIDIA's forward compatibility package, CUDA goes beyond what the kernel's driver reports.
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    is_extended = any(
        folder.rstrip("/").endswith(("/compat", "/compat/lib", "/lib.real")) for folder in folders
    )
    return _query_driver()[1] if visible() and not is_extended else None


def _named_by(word: str, devices: list[tuple[str, Capability]]) -> list[Capability]:
    if word.startswith("MIG-"):  # a slice has an id of its own, so any GPU that can be sliced may be meant
        return [capability for _, capability in devices if capability == (8, 0) or capability >= (9, 0)]
    if word.startswith("GPU-"):
        return [capability for uuid, capability in devices if uuid.startswith(word)]
    return [capability for index, (_, capability) in enumerate(devices) if word == str(index)]


@functools.cache
def _query_driver() -> tuple[list[tuple[str, Capability]], tuple[int, int] | None]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return [], None
    if nvml.nvmlInit_v2():
        return [], None
    count, major, minor, version = (ctypes.c_int() for _ in range(4))
    handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    devices = []
    for index in range(count.value):
        # A scheduler may forbid some of the machine's GPUs.
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            continue
        if not nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)):
            nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
            devices.append((uuid.value.decode(), (major.value, minor.value)))
    failed = nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(version))
    nvml.nvmlShutdown()
    return devices, None if failed else (version.value // 1000, version.value % 1000 // 10)
