"""What `--follow` tells the processes below it about their job."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.placement.options import Options


class Job(NamedTuple):
    cpus: CpuSet
    gpus: tuple[str, ...]
    options: Options  # for its workers
    memory: str | None
    launcher: Mapping[str, str]  # the variables of launchers whose rank it is as a whole
    warned: tuple[str, ...]  # the codes of the warnings that it has given
    pid: int | None

    def encode(self) -> str:
        return json.dumps(self._asdict() | {"cpus": str(self.cpus)}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Job":
        fields: dict[str, Any] = json.loads(text)
        fields.update(cpus=CpuSet(fields["cpus"]), gpus=tuple(fields["gpus"]))
        return cls(**fields)
