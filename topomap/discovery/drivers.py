"""The answers of drivers' libraries: recorded ones or, on a live machine, new ones."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from topomap.discovery.source import Source
from topomap.model.drivers import Answer, HostSetup
from topomap.model.lazy import cached_property
from topomap.vendors import visibility

if TYPE_CHECKING:
    from topomap.model.opencl import ClPlatform


class Drivers:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.answers = list(source.answers)

    def ask(self, question: str, env: Mapping[str, str] | None = None) -> Answer | None:
        """None if it cannot be asked. Give `env` if the answer holds only under those variables."""
        for answer in self.answers:
            if answer.question == question and (env is None or answer.env == visibility(env)):
                return answer
        if not self._source.live or sys.platform == "win32":
            return None
        from topomap.probe.live import ask_child

        env = self._source.env if env is None else env
        self.answers.append(answer := ask_child(question, env, self._source.driver_timeout))
        return answer

    @cached_property
    def opencl(self) -> Answer | None:
        return self.ask("opencl") if self._source.opencl else None

    @cached_property
    def platforms(self) -> "tuple[ClPlatform, ...]":
        from topomap.probe.answers import decode_platforms

        return decode_platforms(self.opencl.data) if self.opencl and not self.opencl.error else ()

    @cached_property
    def icd_faults(self) -> list[dict[str, Any]]:
        """The registered drivers that cannot load, or that crash or hang. None without OpenCL."""
        source, recorded = self._source, [a for a in self.answers if a.question == "icd"]
        if not self.opencl:
            return []
        if recorded or not source.live or sys.platform != "linux":
            return list(recorded[0].data or ()) if recorded else []
        from topomap.probe.icd import find_faults

        return find_faults(source.env, source.driver_timeout, self.opencl.crashed)

    @cached_property
    def host_setup(self) -> HostSetup:
        from topomap.probe.setup import read_host_setup

        return read_host_setup(self._source.env) if self._source.live else self._source.setup

    @property
    def why_no_opencl(self) -> str | None:
        if not self.opencl or self.platforms:
            return None
        cause = self.opencl.error or "no OpenCL platform is installed and registered"
        return f"there are no OpenCL names: {cause}"
