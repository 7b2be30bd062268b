"""Numbers the GPUs as CUDA and HIP would in this process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from topomap.discovery.visibility import (
    Filtered,
    filter_cuda,
    filter_hip,
    filter_level_zero,
    filter_rocr,
    names_uuids,
)
from topomap.model.address import as_address
from topomap.model.errors import Notices, quoted
from topomap.model.parts import PciDevice
from topomap.model.reader import Answer, Driver, Slot, Unit

# The usual ways of asking for no device, which deserve no warning.
NO_DEVICE = ("-1", "NoDevFiles")


class Numbering(NamedTuple):
    units: list[Unit]  # all that the vendor has here
    visible: list[Slot]  # in the runtime's order
    limit: str  # completes "... leaves cuda:0 and cuda:1"
    doubt: str | None = None


class Numberer:
    def __init__(
        self,
        env: Mapping[str, str],
        withheld: Collection[Slot],
        ask: Callable[[str, Mapping[str, str]], Answer | None],
        notices: Notices,
    ) -> None:
        self._env, self._ask, self._notices = env, ask, notices
        self._withheld = frozenset(withheld)

    def cuda(self, gpus: Sequence[PciDevice], driver: Driver, *, off_bus: bool) -> Numbering:
        """`off_bus` says that there are signs of NVIDIA GPUs that sysfs does not list."""
        value, order = self._env.get("CUDA_VISIBLE_DEVICES"), self._env.get("CUDA_DEVICE_ORDER")
        units = _units(gpus, driver, keep_order=driver.ordered and order != "PCI_BUS_ID")
        limit = self._limit("NVIDIA", units, "CUDA_VISIBLE_DEVICES")
        if not units and not off_bus:
            return Numbering([], [], limit)
        if order not in (None, "FASTEST_FIRST", "PCI_BUS_ID"):
            limit = f"CUDA_DEVICE_ORDER={quoted(order)} is not PCI_BUS_ID or FASTEST_FIRST, so CUDA"
            self._notices.add("visibility", f"{limit} will not start")
            return Numbering(units, [], f"{limit} offers")
        if any(unit.instance for unit in units) or "MIG-" in (value or ""):
            units = self._with_mig_uuids(units)
        usable = self._usable(units)
        whole = [unit for unit in usable if unit.slot.partition is None]
        instances = [unit for unit in usable if unit.slot.partition is not None]
        result = Filtered(whole) if value is None else filter_cuda(value, whole, instances)
        by_uuid = names_uuids(value or "")

        cause = None
        if not units:
            cause = "sysfs does not list NVIDIA's GPUs"
        elif driver.doubt and value != "":
            cause = driver.doubt
        elif instances and result.units and (len(result.units) > 1 or result.units[0] in whole):
            # How CUDA lists MIG instances has changed from driver to driver.
            split = {unit.slot.address for unit in instances}
            if not by_uuid or any(unit.slot.address in split for unit in result.units):
                cause = "MIG is on"
        elif by_uuid and result.bad_entry and "MIG-" in result.bad_entry:
            cause = "sysfs does not list MIG ids"
        elif by_uuid and result.bad_entry and not all(unit.uuid for unit in whole):
            cause = "the GPUs' UUIDs are not known"
        elif result.units and not by_uuid and order != "PCI_BUS_ID" and not driver.ordered:
            usable_gpus = [gpu for gpu in gpus if Slot(gpu.address) not in self._withheld]
            if len({gpu.device_id for gpu in usable_gpus}) > 1 or _models_differ(whole):
                cause = "the GPUs differ and CUDA puts the fastest first"
                if fastest := self._fastest_first(whole):
                    cause = None
                    result = Filtered(fastest) if value is None else filter_cuda(value, fastest, [])
        if cause:
            return self._ask_cuda(Numbering(units, _slots(result), limit), cause)
        self._report("CUDA_VISIBLE_DEVICES", result)
        return Numbering(units, _slots(result), limit)

    def _with_mig_uuids(self, units: list[Unit]) -> list[Unit]:
        answer = self._ask("nvml", self._env)
        units = list(units)
        for gpu in answer.data if answer and not answer.error else ():
            address = as_address(gpu["pci"])
            for mig in gpu["mig"] if address else ():
                siblings = [u for u in units if u.slot.address == address and u.instance]
                known = next((u for u in siblings if u.instance == mig["instance"]), None)
                if known:
                    units[units.index(known)] = known._replace(uuid=mig["uuid"])
                elif address:
                    slot = Slot(address, len(siblings))
                    units.append(Unit(slot, mig["uuid"], instance=mig["instance"]))
        return units

    def _fastest_first(self, gpus: list[Unit]) -> list[Unit] | None:
        env = {name: value for name, value in self._env.items() if name != "CUDA_VISIBLE_DEVICES"}
        answer = self._ask("cuda", env)
        if not answer or answer.error:
            return None
        order = [as_address(device["pci"]) for device in answer.data]
        return [unit for address in order for unit in gpus if unit.slot.address == address]

    def _ask_cuda(self, guess: Numbering, cause: str) -> Numbering:
        answer = self._ask("cuda", self._env)
        if not answer or answer.error:
            failure = (
                f"CUDA could not be asked ({answer.error})"
                if answer
                else "CUDA's answer is not recorded"
            )
            advice = "; set CUDA_DEVICE_ORDER=PCI_BUS_ID" if "fastest" in cause else ""
            doubt = f"cuda:N is uncertain: {cause}, and {failure}{advice}"
            self._notices.add("numbering-uncertain", doubt)
            return guess._replace(doubt=doubt)
        units, visible = list(guess.units), []
        for device in answer.data:
            if not (address := as_address(device["pci"])):
                continue
            here = [unit for unit in units if unit.slot.address == address]
            unit = next((u for u in here if (u.uuid or "")[4:].lower() == device["uuid"]), None)
            if not here:
                units.append(unit := Unit(Slot(address), f"GPU-{device['uuid']}"))
            elif not unit and (here[0].uuid or len(here) > 1):
                # Another UUID at a GPU's address is a MIG instance: the first not yet named.
                blank = next((u for u in here[1:] if not u.uuid), None)
                units = [other for other in units if other != blank]
                slot = blank.slot if blank else Slot(address, len(here) - 1)
                units.append(unit := Unit(slot, f"MIG-{device['uuid']}"))
            visible.append((unit or here[0]).slot)
        return Numbering(units, visible, guess.limit)

    def hip(self, gpus: Sequence[PciDevice], driver: Driver) -> Numbering:
        units = _units(gpus, driver, keep_order=True)
        variable = "HIP_VISIBLE_DEVICES"
        if not self._env.get(variable):
            variable = "CUDA_VISIBLE_DEVICES"
        limit = self._limit("AMD", units, "ROCR_VISIBLE_DEVICES", variable)
        if not units:
            return Numbering([], [], limit)
        first = self._rocr(units, self._env)
        result = filter_hip(self._env.get(variable, ""), first.units)
        self._report("ROCR_VISIBLE_DEVICES", first)
        self._report(variable, result, "HIP")
        doubt = driver.doubt and f"hip:N is uncertain: {driver.doubt}"
        if doubt:
            self._notices.add("numbering-uncertain", doubt)
        return Numbering(units, _slots(result), limit, doubt)

    def rocm_opencl(self, driver: Driver, env: Mapping[str, str]) -> list[Slot]:
        """What ROCm's OpenCL lists under `env`, where KFD says."""
        units = [] if driver.doubt else self._rocr(driver.units, env).units
        return _slots(filter_hip(env.get("GPU_DEVICE_ORDINAL", ""), units))

    def _rocr(self, units: Sequence[Unit], env: Mapping[str, str]) -> Filtered:
        usable, value = self._usable(units), env.get("ROCR_VISIBLE_DEVICES")
        return Filtered(usable) if value is None else filter_rocr(value, usable)

    def level_zero(self, gpus: Sequence[PciDevice]) -> Numbering:
        units = _units(gpus, Driver(), keep_order=False)
        value = self._env.get("ZE_AFFINITY_MASK", "") if units else ""
        result = filter_level_zero(value, self._usable(units))
        doubt = None
        # Data Center GPU Max (0bdx) counts tiles; an integrated GPU (on bus 0) may come last.
        tiled = any((gpu.device_id or 0) >> 4 == 0x0BD for gpu in gpus)
        if value and (tiled or len({gpu.device_id for gpu in gpus}) > 1):
            doubt = (
                "ZE_AFFINITY_MASK is uncertain: Level Zero may count tiles or reorder these GPUs"
            )
            self._notices.add("numbering-uncertain", doubt)
        else:
            self._report("ZE_AFFINITY_MASK", result)
        return Numbering(units, _slots(result), "", doubt)

    def _usable(self, units: Sequence[Unit]) -> list[Unit]:
        return [u for u in units if not {u.slot, Slot(u.slot.address)} & self._withheld]

    def _limit(self, vendor: str, units: Sequence[Unit], *variables: str) -> str:
        if not units:
            return f"this machine has no {vendor} GPU, so there is"
        causes = [f"{name}={self._env[name]}" for name in variables if name in self._env]
        if len(self._usable(units)) < len(units):
            causes.insert(0, "what this process may open")
        return f"{', with '.join(causes)} leaves" if causes else "this machine has"

    def _report(self, variable: str, result: Filtered, runtime: str = "the runtime") -> None:
        if result.bad_entry is not None and result.bad_entry not in NO_DEVICE:
            self._notices.add(
                "visibility",
                f"{variable} has {quoted(result.bad_entry)}, which to {runtime} is no device or "
                f"a repeat, so it sees {len(result.units) or 'none'} of the GPUs",
            )


def _units(gpus: Sequence[PciDevice], driver: Driver, *, keep_order: bool) -> list[Unit]:
    """The driver's units, and one for each GPU that it does not list."""
    listed = {unit.slot.address for unit in driver.units}
    units = [*driver.units, *(Unit(Slot(g.address)) for g in gpus if g.address not in listed)]
    return units if keep_order else sorted(units, key=lambda unit: unit.slot.address)


def _slots(result: Filtered) -> list[Slot]:
    return [unit.slot for unit in result.units]


def _models_differ(units: Sequence[Unit]) -> bool:
    return len({unit.model for unit in units if unit.model}) > 1
