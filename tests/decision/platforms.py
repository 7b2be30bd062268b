"""Built answers of OpenCL drivers."""

from topomap.discovery.load import with_opencl
from topomap.testing import build

TWO_GPUS = build(gpus=2, opencl=False)


def device(address=None, kind="gpu", **properties):
    """Return a driver's answer about one device."""
    bus = {"khr": [0, address.bus, address.device, 0]} if address else {}
    return {"name": "Built", "kind": kind, "bus": bus, "uuid": None, "properties": properties}


def offering(*platforms, built=TWO_GPUS, **env):
    """Return a machine with these platforms, each given as its name and then its devices."""
    answer = [{"name": n, "vendor": "", "version": "", "devices": d} for n, *d in platforms]
    return with_opencl(built.load(env=env), answer)


CPU = device(kind="cpu")
INTEGRATED = device(CL_DEVICE_HOST_UNIFIED_MEMORY=True)
