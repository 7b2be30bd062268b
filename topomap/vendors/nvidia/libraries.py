"""Asks NVIDIA's libraries, in this process, what sysfs cannot say."""

import ctypes
import uuid
from collections.abc import Callable, Iterator
from typing import Any

_CUDA_ERROR_NO_DEVICE = 100
_NVLINK_DEVICE_TYPE_SWITCH = 2


def cuda_devices() -> list[dict[str, object]]:
    """Return the address and UUID of each of CUDA's devices, in CUDA's order.

    This makes no context, and so takes no GPU memory.
    """
    cuda = ctypes.CDLL("libcuda.so.1")

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"CUDA gave error {status}")

    status = cuda.cuInit(0)
    if status == _CUDA_ERROR_NO_DEVICE:
        return []
    check(status)
    count = ctypes.c_int()
    check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    # Only the second version, from CUDA 11.4, tells MIG instances apart.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    devices: list[dict[str, object]] = []
    for ordinal in range(count.value):
        device = ctypes.c_int()
        address = ctypes.create_string_buffer(32)
        identity = ctypes.create_string_buffer(16)
        check(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        check(cuda.cuDeviceGetPCIBusId(address, len(address), device))
        check(get_uuid(identity, device))
        devices.append({"pci": address.value.decode(), "uuid": str(uuid.UUID(bytes=identity.raw))})
    return devices


class _Nvml:
    """NVIDIA's management library, started and ready for questions."""

    def __init__(self) -> None:
        try:
            import pynvml  # It is optional.
        except ImportError:
            raise RuntimeError("nvidia-ml-py is not installed") from None
        pynvml.nvmlInit()
        self.library = pynvml

    def get(self, name: str, *arguments: object) -> Any:
        """Return the result of nvmlDeviceGet<name>, or None if that is unsupported or refused."""
        try:
            return getattr(self.library, f"nvmlDeviceGet{name}")(*arguments)
        except self.library.NVMLError:
            return None

    def gpus(self) -> Iterator[tuple[str, object]]:
        """Yield each GPU's PCI address and handle."""
        for index in range(self.get("Count") or 0):
            gpu = self.get("HandleByIndex", index)
            pci = self.get("PciInfo", gpu) if gpu else None
            if pci:
                yield pci.busId, gpu

    def memory(self, device: object) -> int | None:
        return getattr(self.get("MemoryInfo", device), "total", None)

    def instances(self, gpu: object) -> Iterator[dict[str, object]]:
        """Yield the UUID, the ids and the size of memory of each of a GPU's MIG instances."""
        for index in range(self.get("MaxMigDeviceCount", gpu) or 0):
            mig = self.get("MigDeviceHandleByIndex", gpu, index)
            if mig and self.get("UUID", mig):
                ids = f"{self.get('GpuInstanceId', mig)}/{self.get('ComputeInstanceId', mig)}"
                yield {"uuid": self.get("UUID", mig), "instance": ids, "memory": self.memory(mig)}

    def nvlinks(self, gpu: object) -> Iterator[str]:
        """Yield the far end of each active link: an address, or "switch"."""
        for link in range(self.library.NVML_NVLINK_MAX_LINKS):
            if not self.get("NvLinkState", gpu, link):
                continue
            if self.get("NvLinkRemoteDeviceType", gpu, link) == _NVLINK_DEVICE_TYPE_SWITCH:
                yield "switch"
            elif remote := self.get("NvLinkRemotePciInfo", gpu, link):
                yield remote.busId


def nvml_devices() -> list[dict[str, object]]:
    """Return each GPU's address, MIG instances, NVLinks and size of memory."""
    nvml = _Nvml()
    return [
        {
            "pci": address,
            "mig": list(nvml.instances(gpu)),
            "nvlinks": list(nvml.nvlinks(gpu)),
            "memory": nvml.memory(gpu),
        }
        for address, gpu in nvml.gpus()
    ]


def nvml_processes() -> list[dict[str, object]]:
    """Return each GPU's address, the ids of all its processes, and of those that compute."""
    nvml = _Nvml()

    def pids(gpu: object, *kinds: str) -> list[int]:
        lists = (nvml.get(f"{kind}RunningProcesses", gpu) for kind in kinds)
        return [process.pid for processes in lists for process in processes or ()]

    def is_mps_server(pid: int) -> bool:
        try:
            return "nvidia-cuda-mps-server" in str(nvml.library.nvmlSystemGetProcessName(pid))
        except (nvml.library.NVMLError, AttributeError):
            return False

    result: list[dict[str, object]] = []
    for address, gpu in nvml.gpus():
        working = pids(gpu, "Compute", "MPSCompute")
        computing = [pid for pid in working if not is_mps_server(pid)]
        if nvml.get("ComputeRunningProcesses", gpu) is None:
            raise RuntimeError(f"it does not list the processes of {address}")
        every = working + pids(gpu, "Graphics")
        result.append({"pci": address, "pids": every, "computing": computing})
    return result


QUESTIONS: dict[str, Callable[[], object]] = {
    "cuda": cuda_devices,
    "nvml": nvml_devices,
    "nvml-processes": nvml_processes,
}
