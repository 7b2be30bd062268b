"""The priority cores of some Xeon 6 models, which run faster than the rest.

Only root can ask which they are, so they are known by the model, as in vLLM's numa_utils.py.
"""

import errno
import re

from topomap.model.cpuset import CpuSet
from topomap.model.hardware import Hardware
from topomap.sysfs.cpus import CPU
from topomap.sysfs.files import Files, natural

# With priority cores turned on, CPU 0 has this rating, and they are the first two of so many CPUs.
_MODELS = {"6776P": (46, 16), "6774P": (46, 16), "6962P": (44, 18)}


def read_priority(files: Files, hardware: Hardware) -> tuple[CpuSet, str]:
    """Their CPUs and the processor's model, or nothing."""
    quiet = (errno.EIO, errno.ENODEV, errno.EACCES, errno.EFBIG)
    rating = files.get(f"{CPU}/cpu0/acpi_cppc/highest_perf", natural, quiet)
    if rating not in [known for known, _ in _MODELS.values()]:
        return CpuSet(), ""
    name = re.compile(r"^model name\s*:.*Xeon.*\b([0-9]{4}P)\b", re.MULTILINE | re.IGNORECASE)
    model = match[1].upper() if (match := files.get("proc/cpuinfo", name.search, quiet)) else ""
    expected, stride = _MODELS.get(model, (None, 0))
    # The table holds only where CPUs are numbered core by core through each package in turn.
    is_usual = not any({0, 1} <= core for core in hardware.cores)
    is_usual &= not any(
        0 in package and 1 in hardware.online - package for package in hardware.packages
    )
    if rating != expected or not is_usual:
        return CpuSet(), ""
    return CpuSet(cpu for cpu in hardware.online if cpu % stride < 2), f"Xeon {model}"
