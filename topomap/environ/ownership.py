"""A process's variables, and whose each one is: topomap's or the user's."""

from collections.abc import Mapping

from topomap.environ.state import read_job, read_state
from topomap.model.cpuset import CpuSet
from topomap.model.thread_libraries import thread_counts


class Environment:
    """topomap may replace what it exported itself. What the user set stays."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables, self.state = variables, read_state(variables)
        self.job = read_job(variables)  # the followed job that the process is part of
        # A variable that has changed since topomap exported it has become the user's.
        exported = self.state.exported.items()
        self.ours = {name: value for name, value in exported if variables.get(name) == value}
        self.users = {name: value for name, value in variables.items() if name not in self.ours}
        # Frameworks export thread counts for their workers. So in a followed job, only a count
        # that was there when the job started is the user's.
        self.frameworks: dict[str, int] = {}
        if self.job and (at_start := self.state.job_counts) is not None:
            counts = thread_counts(self.users).items()
            self.frameworks = {name: count for name, count in counts if at_start.get(name) != count}
        for name in self.frameworks:
            del self.users[name]

    def first_found(self, found: CpuSet) -> CpuSet:
        """The mask that topomap first found, given the one that this process would plan from."""
        earlier = self.state.first_found
        return earlier if earlier and found <= earlier else found

    def may_set(self, name: str) -> bool:
        """Whether others have left a variable to topomap. An empty one counts as unset."""
        return name in self.ours or not self.variables.get(name)


def is_disabled(env: Mapping[str, str]) -> bool:
    return env.get("TOPOMAP_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")
