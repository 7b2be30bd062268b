"""Stands for pynvml, with three GPUs of which the first two have NVLinks."""

from types import SimpleNamespace as Info

NVML_NVLINK_MAX_LINKS = 4


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 3


def nvmlDeviceGetHandleByIndex(index):
    return ["13", "14", "23"][index]


def nvmlDeviceGetPciInfo(gpu):
    return Info(busId=f"00000000:{gpu}:00.0")


def nvmlDeviceGetNvLinkState(gpu, link):
    return gpu != "23" and link < 3


def nvmlDeviceGetNvLinkRemotePciInfo(gpu, link):
    return nvmlDeviceGetPciInfo(str(27 - int(gpu)))


def nvmlDeviceGetMemoryInfo(gpu):
    return Info(total=int(gpu) << 30)


def __getattr__(name):
    def unsupported(*arguments):
        raise NVMLError

    return unsupported
