"""/dev: whether this process may open a device file. Only evidence counts as a refusal."""

from topomap.sysfs.cgroup import read_mounts
from topomap.sysfs.files import Files


class DeviceFiles:
    """The files under /dev, for asking which of them this process is denied."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._names = files.list("dev")

    def denies(self, node: str, *family: str) -> bool:
        """Return whether there is evidence that this process cannot open /dev/`node`.

        `family` holds the prefixes of related names in /dev. A file that is missing while its
        relatives are there has been withheld.
        """
        path = f"dev/{node}"
        if node in self._names or self._files.exists(path):
            return not self._files.tree.may_open(path)
        if any(name.startswith(family) for name in self._names):
            return True
        # With no relatives, this is a partial copy, a host whose driver has not made its files
        # yet, or a container without GPUs. Only the container has a tmpfs of its own at /dev.
        mounts = [mount.kind for mount in read_mounts(self._files) if mount.path == "dev"]
        return "null" in self._names and mounts[-1:] == ["tmpfs"]
