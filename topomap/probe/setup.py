"""Looks at how this machine's software is set up, without loading a driver."""

import contextlib
import errno
import glob
import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from topomap.model.drivers import HostSetup
from topomap.probe import icd, mempolicy
from topomap.vendors import VENDORS

_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", "/usr/lib/*-linux-gnu")


def read_host_setup(env: Mapping[str, str]) -> HostSetup:
    """Return how this machine's OpenCL drivers, memory policies and device files are set up."""
    return HostSetup(
        opencl_installed=_installed_libraries(env),
        memory_policy_error=_memory_policy_error(),
        opencl_registered=_names(icd.registered(env).values()),
        opencl_named=_names(icd.named(env)),
        closed_files=dict(_closed_files()),
    )


def _installed_libraries(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the file names of the vendors' OpenCL libraries that are in a likely folder."""
    folders = [*filter(None, env.get("LD_LIBRARY_PATH", "").split(":")), *_LIBRARY_FOLDERS]
    folders += [folder for vendor in VENDORS for folder in vendor.opencl_folders]
    libraries = filter(None, (vendor.opencl_library for vendor in VENDORS))
    return tuple(
        name for name in libraries if any(glob.glob(f"{folder}/{name}") for folder in folders)
    )


def _memory_policy_error() -> str | None:
    """Return why the kernel refuses memory policies, or None if it allows them or has none."""
    try:
        mempolicy.set_policy(*mempolicy.get_policy())  # This sets what is already set.
    except OSError as error:
        return None if error.errno == errno.ENOSYS else error.strerror
    return None


def _closed_files() -> Iterator[tuple[str, str]]:
    """Yield each GPU's device file that its permissions close to this user, with its group."""
    for path in sorted([*glob.glob("/dev/kfd"), *glob.glob("/dev/dri/renderD*")]):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # If the permissions allow it and it is refused all the same, a cgroup is the cause.
            if not _permissions_allow(status) and not os.access(path, os.R_OK | os.W_OK):
                yield path.removeprefix("/dev/"), _group_name(status.st_gid)


def _permissions_allow(status: os.stat_result) -> bool:
    """Return whether a file's mode lets this user read and write it."""
    if os.geteuid() == 0:
        return True
    if status.st_uid == os.geteuid():
        needed = stat.S_IRUSR | stat.S_IWUSR
    elif status.st_gid in (os.getegid(), *os.getgroups()):
        needed = stat.S_IRGRP | stat.S_IWGRP
    else:
        needed = stat.S_IROTH | stat.S_IWOTH
    return status.st_mode & needed == needed


def _group_name(number: int) -> str:
    import grp  # Windows lacks this module.

    try:
        return grp.getgrgid(number).gr_name
    except KeyError:  # A container may have no name for the group.
        return str(number)


def _names(libraries: Iterable[str]) -> tuple[str, ...]:
    """Return the libraries' file names, without their folders."""
    return tuple(os.path.basename(library.strip()) for library in libraries if library)
