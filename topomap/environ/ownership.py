"""A process's variables, and whose each one is: topomap's or the user's."""

from collections.abc import Mapping

from topomap.environ.state import read_job, read_state
from topomap.model.cpuset import CpuSet
from topomap.model.thread_libraries import thread_counts


class Environment:
    """A process's variables, sorted by who set them.

    topomap may replace what it exported itself, which is `ours`. What the user set stays, and is
    `users`. `frameworks` are the thread counts that a framework has exported for its workers.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables
        self.state = read_state(variables)
        self.job = read_job(variables)  # the followed job that the process is part of
        # A variable that has changed since topomap exported it has become the user's.
        exported = self.state.exported.items()
        self.ours = {name: value for name, value in exported if variables.get(name) == value}
        others = {name: value for name, value in variables.items() if name not in self.ours}
        # In a followed job, only a count that was there when the job started is the user's.
        self.frameworks: dict[str, int] = {}
        at_start = self.state.job_counts
        if self.job and at_start is not None:
            counts = thread_counts(others).items()
            self.frameworks = {name: count for name, count in counts if at_start.get(name) != count}
        self.users = {name: value for name, value in others.items() if name not in self.frameworks}

    def first_found(self, found: CpuSet) -> CpuSet:
        """Return the mask that topomap first found, given the one that this process plans from."""
        earlier = self.state.first_found
        return earlier if earlier and found <= earlier else found

    def may_set(self, name: str) -> bool:
        """Whether others have left a variable to topomap. An empty one counts as unset."""
        return name in self.ours or not self.variables.get(name)


def is_disabled(env: Mapping[str, str]) -> bool:
    """Whether TOPOMAP_DISABLE turns binding off."""
    return env.get("TOPOMAP_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")
