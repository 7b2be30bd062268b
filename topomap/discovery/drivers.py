"""The answers of drivers' libraries: recorded ones or, on a live machine, new ones."""

import sys
from collections.abc import Mapping
from typing import Any

from topomap.discovery.source import Source
from topomap.model.drivers import Answer, HostSetup
from topomap.model.lazy import cached_property
from topomap.model.opencl import ClPlatform
from topomap.vendors import visibility


class Drivers:
    """Puts questions to drivers' libraries. `answers` keeps what they, or a recording, said."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.answers = list(source.answers)

    def ask(self, question: str, env: Mapping[str, str] | None = None) -> Answer | None:
        """Return the answer to a question, or None if there is none and no driver can be asked.

        Give `env` if the answer holds only under those variables.
        """
        for answer in self.answers:
            if answer.question == question and (env is None or answer.env == visibility(env)):
                return answer
        if not self._source.live or sys.platform == "win32":
            return None
        from topomap.probe.live import ask_child  # It imports subprocess.

        env = self._source.env if env is None else env
        answer = ask_child(question, env, self._source.driver_timeout)
        self.answers.append(answer)
        return answer

    @cached_property
    def opencl(self) -> Answer | None:
        """OpenCL's answer, or None if OpenCL may not or cannot be asked."""
        return self.ask("opencl") if self._source.opencl else None

    @cached_property
    def platforms(self) -> tuple[ClPlatform, ...]:
        """The OpenCL platforms in that answer."""
        from topomap.probe.answers import decode_platforms  # A plain `run` does not use OpenCL.

        return decode_platforms(self.opencl.data) if self.opencl and not self.opencl.error else ()

    @cached_property
    def icd_faults(self) -> list[dict[str, Any]]:
        """The registered drivers that cannot load, or that crash or hang. Empty without OpenCL."""
        if not self.opencl:
            return []
        for answer in self.answers:
            if answer.question == "icd":
                return list(answer.data or ())
        source = self._source
        if not source.live or sys.platform != "linux":
            return []
        from topomap.probe.icd import find_faults  # A plain `run` does not use OpenCL.

        return find_faults(source.env, source.driver_timeout, self.opencl.crashed)

    @cached_property
    def host_setup(self) -> HostSetup:
        """How the host's software is set up: read now, or taken from the recording."""
        from topomap.probe.setup import read_host_setup  # A plain `run` checks no set-up.

        return read_host_setup(self._source.env) if self._source.live else self._source.setup

    @property
    def why_no_opencl(self) -> str | None:
        """A message that says why OpenCL has no platforms, if it was asked and has none."""
        if not self.opencl or self.platforms:
            return None
        cause = self.opencl.error or "no OpenCL platform is installed and registered"
        return f"there are no OpenCL names: {cause}"
