"""The files and answers of each vendor's drivers, on a built machine."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.drivers import Answer
from topomap.sysfs.pci import PCI
from topomap.sysfs.tree import MemoryTree
from topomap.testing.processors import link, put
from topomap.vendors.amd import kfd
from topomap.vendors.nvidia import procfs

_FIRST_RENDER_MINOR = 128
_XGMI = 11  # The type of an xGMI link in KFD's files.


class PciIds(NamedTuple):
    """What sysfs says that a PCI device is."""

    class_code: int
    vendor: int
    device: int
    driver: str | None  # The kernel driver that is bound to the device.


class DeviceOptions(NamedTuple):
    """The device keywords of `build`."""

    vendor: str
    gpus_per_switch: int
    nics_per_switch: int
    partitions: int
    domain_per_gpu: bool
    hide_locality: bool
    withheld: frozenset[int]
    other_devices: int
    opencl: bool


def _opencl_answer(
    options: DeviceOptions, platform: str, devices: Sequence[dict[str, object]]
) -> list[Answer]:
    """Return OpenCL's answer for one platform with these devices, if the machine is to have one."""
    if not options.opencl:
        return []
    name = MAKES[options.vendor].model
    common = {"name": name, "kind": "gpu", "uuid": None, "properties": {"CL_DEVICE_NAME": name}}
    entry = {
        "name": platform,
        "vendor": "built",
        "version": "built",
        "devices": [common | device for device in devices],
    }
    return [Answer("opencl", {}, [entry])]


def _khr_address(address: PciAddress) -> list[int]:
    """Return an address as the query cl_khr_pci_bus_info gives it."""
    return [address.domain, address.bus, address.device, address.function]


def _add_nvidia(tree: MemoryTree, gpus: list[PciAddress], options: DeviceOptions) -> list[Answer]:
    """Write the files of NVIDIA's driver, and return the answers of NVML, CUDA and OpenCL."""
    tree.add_file("dev/nvidiactl", b"")
    opencl: list[dict[str, object]] = []
    nvml = []
    cuda = []
    instances = range(1, options.partitions + 1) if options.partitions > 1 else ()
    for minor, address in enumerate(gpus):
        uuid = f"{0xA0 + minor:02x}b011d0-0000-4000-8000-000000000000"[-36:]
        lines = {"Model": MAKES["nvidia"].model, "GPU UUID": f"GPU-{uuid}", "Device Minor": minor}
        text = "\n".join(f"{key}: \t {value}" for key, value in lines.items())
        put(tree, f"{procfs.GPUS}/{address}", information=text)
        for instance in instances:
            tree.add_folder(f"{procfs.CAPABILITIES}/gpu{minor}/mig/gi{instance}/ci0")
        if minor in options.withheld:
            continue
        tree.add_file(f"dev/nvidia{minor}", b"")
        mig = []
        for instance in instances:
            mig_uuid = f"{uuid[:-2]}{instance:02x}"
            mig.append({"uuid": f"MIG-{mig_uuid}", "instance": f"{instance}/0"})
            cuda.append({"pci": str(address), "uuid": mig_uuid})
        nvml.append({"pci": str(address), "mig": mig, "nvlinks": ["switch"] * 18})
        nv_address = [address.bus, address.device, address.domain]
        opencl.append({"bus": {"khr": _khr_address(address), "nv": nv_address}, "uuid": uuid})
    answers = [Answer("nvml", {}, nvml)]
    if cuda:
        answers.append(Answer("cuda", {}, cuda))
    if not instances:
        answers += _opencl_answer(options, "NVIDIA CUDA", opencl)
    return answers


def _add_amd(tree: MemoryTree, gpus: list[PciAddress], options: DeviceOptions) -> list[Answer]:
    """Write the files of AMD's driver, with a KFD node a partition, and return OpenCL's answer."""

    def put_properties(folder: str, **properties: int) -> None:
        text = "\n".join(f"{key} {value}" for key, value in properties.items())
        put(tree, folder, properties=text)

    tree.add_file("dev/kfd", b"")
    put_properties(f"{kfd.NODES}/0", cpu_cores_count=1, simd_count=0)
    opencl: list[dict[str, object]] = []
    units = itertools.product(range(len(gpus)), range(options.partitions))
    for node, (gpu, partition) in enumerate(units, start=1):
        address = gpus[gpu]
        folder = f"{kfd.NODES}/{node}"
        render_minor = _FIRST_RENDER_MINOR + node - 1
        put_properties(
            folder,
            simd_count=912,
            location_id=address.bus << 8 | address.device << 3 | partition,
            domain=address.domain,
            unique_id=(0xA0 + gpu) << 56,
            drm_render_minor=render_minor,
        )
        put(tree, folder, gpu_id=1000 + node)
        # Each partition is linked to the first partition of every other GPU.
        peers = (1 + other * options.partitions for other in range(len(gpus)) if other != gpu)
        for index, peer in enumerate(peers):
            put_properties(f"{folder}/io_links/{index}", type=_XGMI, node_from=node, node_to=peer)
        if gpu not in options.withheld:
            tree.add_file(f"dev/dri/renderD{render_minor}", b"")
            opencl.append({"bus": {"amd": [address.bus, address.device, partition]}})
    return _opencl_answer(options, "AMD Accelerated Parallel Processing", opencl)


def _add_intel(tree: MemoryTree, gpus: list[PciAddress], options: DeviceOptions) -> list[Answer]:
    """Write the files of Intel's driver, and return OpenCL's answer, with a device a tile."""
    tree.add_folder("dev/dri")
    opencl: list[dict[str, object]] = []
    for number, address in enumerate(gpus):
        folder = tree.resolve(f"{PCI}/{address}")
        render = f"renderD{_FIRST_RENDER_MINOR + number}"
        link(tree, f"sys/class/drm/{render}", f"{folder}/drm/{render}")
        link(tree, f"{folder}/drm/card{number}/device", folder)
        for tile in range(options.partitions):
            put(tree, f"{folder}/drm/card{number}/gt/gt{tile}", id=tile)
        if number not in options.withheld:
            tree.add_file(f"dev/dri/{render}", b"")
            opencl += [{"bus": {"khr": _khr_address(address)}}] * options.partitions
    return _opencl_answer(options, "Intel(R) OpenCL Graphics", opencl)


class Make(NamedTuple):
    """The GPU that a built machine has for one vendor."""

    ids: PciIds
    model: str
    add_driver: Callable[[MemoryTree, list[PciAddress], DeviceOptions], list[Answer]]


MAKES = {
    "nvidia": Make(
        ids=PciIds(class_code=0x030200, vendor=0x10DE, device=0x2330, driver="nvidia"),
        model="NVIDIA H100 80GB HBM3",
        add_driver=_add_nvidia,
    ),
    "amd": Make(
        ids=PciIds(class_code=0x120000, vendor=0x1002, device=0x74A0, driver="amdgpu"),
        model="gfx942",
        add_driver=_add_amd,
    ),
    "intel": Make(
        ids=PciIds(class_code=0x038000, vendor=0x8086, device=0x0BD6, driver="i915"),
        model="Intel(R) Data Center GPU Max",
        add_driver=_add_intel,
    ),
}
