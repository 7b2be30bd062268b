"""The variables by which frameworks, and Open MPI, bind their own workers."""

import re
from collections.abc import Mapping, Sequence

TENSORRT_LLM = "TLLM_NUMA_AWARE_WORKER_AFFINITY"  # Unless this is 0, a narrow mask is cleared.
SGLANG_NUMA = "SGLANG_AUTO_NUMA_BIND"  # SGLang keeps within the mask, but sets a memory policy.
ON_BY_DEFAULT = (TENSORRT_LLM, SGLANG_NUMA)
# The switch of each framework that binds its own workers.
SWITCHES = (*ON_BY_DEFAULT, "SGLANG_SET_CPU_AFFINITY", "ACCELERATE_CPU_AFFINITY")

# By default, Open MPI binds what it starts to a core or a socket, whatever mask it was given.
OPEN_MPI_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_inherit": "1",  # so that this also holds for MPI_Comm_spawn
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # for Open MPI 5
}
# Where a user or a site keeps Open MPI's settings.
OPEN_MPI_FILES = ("~/.openmpi/mca-params.conf", "/etc/openmpi/openmpi-mca-params.conf")
# The flags and parameters that ask for a binding, which the variables above would override.
_BINDS = (
    r"binding_policy[\s=]+(?!none)\w"
    r"|(map-?by|mapping_policy)[\s=]+\S*"
    r"(pe=|pe-list|rankfile|hwthread|core|cache|socket|package|numa)"
    r"|(^|\s)--?(rankfile|rf|cpus-per-(proc|rank)|n?persocket)[\s=]"
    r"|(orte_rankfile|cpus_per_proc)[\s=]"
)


def asks_open_mpi_to_bind(users: Mapping[str, str], command: Sequence[str], settings: str) -> bool:
    """Whether the user's variables, the command or the settings files ask for a binding."""
    variables = (f"{name}={value}" for name, value in users.items() if "_MCA_" in name)
    lines = (line.partition("#")[0] for line in settings.splitlines())
    return bool(re.search(_BINDS, " ".join((*variables, *command, *lines)), re.IGNORECASE))


def is_switched_on(env: Mapping[str, str], switch: str) -> bool:
    return env.get(switch, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")
