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
# These ask for a binding too, but the variables above would silently override them.
_OPEN_MPI_MAPPINGS = (
    "OMPI_MCA_rmaps_base_mapping_policy",
    "OMPI_MCA_rmaps_base_cpus_per_proc",
    "OMPI_MCA_orte_rankfile",
    "PRTE_MCA_rmaps_default_mapping_policy",
)
_OPEN_MPI_FLAGS = (
    r"(^|\s)--?(rankfile|rf|cpus-per-(proc|rank)|n?persocket)[\s=]"
    r"|--?map-?by[\s=]\S*(pe=|pe-list|rankfile|hwthread|core|cache|socket|package|numa)"
)


def asks_open_mpi_to_bind(users: Mapping[str, str], command: Sequence[str]) -> bool:
    """Whether the user's variables, or flags in the command, choose Open MPI's binding."""
    policies = (users.get(name, "") for name in OPEN_MPI_UNBOUND if name.endswith("policy"))
    if any(policy.strip().lower() not in ("", "none") for policy in policies):
        return True
    if any(users.get(name) for name in _OPEN_MPI_MAPPINGS):
        return True
    return bool(re.search(_OPEN_MPI_FLAGS, " ".join(command), re.IGNORECASE))


def open_mpi_binds_spawned(users: Mapping[str, str]) -> bool:
    """Whether this is the only rank of an mpirun that will bind the workers that it spawns."""
    passes_policy_on = users.get("OMPI_MCA_rmaps_base_inherit") == "1"
    return users.get("OMPI_COMM_WORLD_SIZE") == "1" and not passes_policy_on


def is_switched_on(env: Mapping[str, str], switch: str) -> bool:
    return env.get(switch, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")
