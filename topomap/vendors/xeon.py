"""The priority cores of some Xeon 6 models, which run faster than the rest.

Only root can ask which they are, so they are known by the model, as in vLLM's numa_utils.py.
"""

import errno
import re

from topomap.model.cpuset import CpuSet
from topomap.model.hardware import Hardware
from topomap.sysfs.cpus import CPU
from topomap.sysfs.files import Files, natural

# For each model: CPU 0's rating while priority cores are turned on, and a stride. The priority
# cores are the first two CPUs of each stride: 0, 1, 16, 17 and so on.
_MODELS = {"6776P": (46, 16), "6774P": (46, 16), "6962P": (44, 18)}


def read_priority(files: Files, hardware: Hardware) -> tuple[CpuSet, str]:
    """Return the CPUs of priority cores and the processor's model, or an empty set and ""."""
    quiet = (errno.EIO, errno.ENODEV, errno.EACCES, errno.EFBIG)
    rating = files.get(f"{CPU}/cpu0/acpi_cppc/highest_perf", natural, quiet)
    if rating not in [known for known, _ in _MODELS.values()]:
        return CpuSet(), ""
    name = re.compile(r"^model name\s*:.*Xeon.*\b([0-9]{4}P)\b", re.MULTILINE | re.IGNORECASE)
    match = files.get("proc/cpuinfo", name.search, quiet)
    model = match[1].upper() if match else ""
    expected, stride = _MODELS.get(model, (None, 0))
    # The table holds only where CPUs are numbered core by core through each package in turn.
    siblings_are_adjacent = any({0, 1} <= core for core in hardware.cores)
    packages_alternate = any(
        0 in package and 1 in hardware.online - package for package in hardware.packages
    )
    if rating != expected or siblings_are_adjacent or packages_alternate:
        return CpuSet(), ""
    return CpuSet(cpu for cpu in hardware.online if cpu % stride < 2), f"Xeon {model}"
