"""The environment variables that tell a worker, and its libraries, about its placement."""

from collections.abc import Sequence

from topomap.model.machine import Machine
from topomap.model.parts import INTEL
from topomap.placement.values import Placement

Changes = dict[str, str | None]  # None unsets a variable


def device_variables(machine: Machine, placement: Placement) -> Changes:
    changes: Changes = {
        "TOPOMAP_DEVICE": ",".join(map(str, placement.pci)) or None,
        "TOPOMAP_DEVICE_INDEX": ",".join(map(str, placement.device_indices)) or None,
    }
    # An earlier placement's values go. One that the user set stays, if we have none.
    is_ours = "TOPOMAP_PLACEMENT" in machine.reader.context.env
    return {name: value for name, value in changes.items() if value or is_ours}


def thread_variables(machine: Machine, placement: Placement) -> Changes:
    is_set = machine.reader.context.env.get("OMP_NUM_THREADS")
    return {} if is_set else {"OMP_NUM_THREADS": str(placement.threads)}


def nic_variables(machine: Machine, placement: Placement) -> Changes:
    """NCCL takes a name as a prefix unless it starts with "=". UCX wants an RDMA device's port."""
    name, entries = placement.nic, machine.reader.hardware.kernel_names
    kind, up = next(((entry.kind, entry.up) for entry in entries if entry.name == name), ("", None))
    if up is False and any(entry.up for entry in entries):
        machine.reader.notices.add("nic-down", f"the nearest network device, {name}, is down")
    if kind == "rdma":
        return {"NCCL_IB_HCA": f"={name}", "UCX_NET_DEVICES": f"{name}:1"}
    if kind == "net":
        return {"NCCL_SOCKET_IFNAME": f"={name}", "UCX_NET_DEVICES": name}
    machine.reader.notices.add("no-nic", "no network device has a name here, so none is chosen")
    return {}


def isolation_variables(machine: Machine, placement: Placement) -> Changes:
    """Narrow the visible devices to the worker's own, which are then numbered from 0."""
    env, indices = machine.reader.context.env, placement.device_indices
    if not placement.devices:
        return {}
    devices = [machine.device(name) for name in placement.devices]
    runtimes = {(device.runtime_name or "").partition(":")[0] for device in devices}
    lineup = machine.reader.quick_catalog.lineup
    intel = [d for d in lineup if d.pci and machine.reader.pci_device(d.pci).vendor_id == INTEL]
    renumbered = ",".join(map(str, range(len(devices))))
    changes: Changes
    if runtimes == {"cuda"}:
        changes = {
            "CUDA_VISIBLE_DEVICES": ",".join(_pick(env.get("CUDA_VISIBLE_DEVICES"), indices))
        }
    elif runtimes == {"hip"}:
        # ROCR's variable narrows OpenCL too. The others count within it, so they start afresh.
        inner = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
        outer = env.get("ROCR_VISIBLE_DEVICES")
        picked = _pick(env.get(inner[0]) or env.get(inner[1]), indices)
        entries = [_pick(outer, [int(e)])[0] if e.isdecimal() else e for e in picked]
        changes = {name: renumbered for name in inner if env.get(name)}
        changes["ROCR_VISIBLE_DEVICES"] = ",".join(entries)
    elif set(devices) <= set(intel):
        listed = {
            entry.strip().partition(".")[0] for entry in env.get("ZE_AFFINITY_MASK", "").split(",")
        }
        mask = ",".join(sorted(filter(str.isdecimal, listed), key=int))
        changes = {"ZE_AFFINITY_MASK": ",".join(_pick(mask, [intel.index(d) for d in devices]))}
    else:
        machine.reader.notices.add(
            "not-isolated", f"no runtime variable selects {devices[0].name}, so it is not isolated"
        )
        return {}
    return changes


def _pick(value: str | None, indices: Sequence[int]) -> list[str]:
    """The entries of a device list that stand for `indices`, whatever form they take."""
    entries = list(dict.fromkeys(value.split(","))) if value else []
    return [entries[index].strip() if index < len(entries) else str(index) for index in indices]
