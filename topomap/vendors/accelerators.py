"""Accelerators that are not GPUs: how to recognise them, and the variables that hide them."""

from collections.abc import Mapping

from topomap.model.errors import quoted

# The PCI class of these accelerators does not say what they are.
CLASSES = (0x0000, 0x0880, 0xFF00)  # unclassified, a system peripheral, and unassigned
MODELS = {
    0x1D0F: (0x7164, 0x7264, 0x7364),  # Amazon's Trainium and Inferentia 2
    0x1AE0: (0x0027, 0x005E, 0x0062, 0x0063, 0x006F, 0x0076),  # Google's TPUs
}
# Each of these variables makes a runtime show only some accelerators, and number them anew.
SELECTING_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "CN_VISIBLE_DEVICES",
    "FURIOSA_DEVICES",
    "HABANA_VISIBLE_DEVICES",
    "HABANA_VISIBLE_MODULES",
    "MLU_VISIBLE_DEVICES",
    "NEURON_RT_VISIBLE_CORES",
    "QBRUNTIME_VISIBLE_DEVICES",
    "RBLN_DEVICES",
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TT_VISIBLE_DEVICES",
)


def doubt_of_all(env: Mapping[str, str]) -> str | None:
    """Return why `accel:all` may not be the list that the ranks' runtime sees, or else None."""
    for name in SELECTING_VARIABLES:
        if env.get(name, "all").strip().lower() != "all":
            return (
                f"accel:all is uncertain: {name}={quoted(env[name])} selects among the "
                "accelerators, by numbers that topomap cannot look up; list them in the runtime's "
                "order, as in --devices accel:2,accel:3"
            )
    return None
