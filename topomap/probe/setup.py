"""Looks at how this machine's software is set up, without loading a driver."""

import contextlib
import errno
import glob
import os
from collections.abc import Iterable, Iterator, Mapping

from topomap.model.drivers import HostSetup
from topomap.probe import icd, mempolicy
from topomap.vendors import VENDORS

_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", "/usr/lib/*-linux-gnu")


def read_host_setup(env: Mapping[str, str]) -> HostSetup:
    folders = [*filter(None, env.get("LD_LIBRARY_PATH", "").split(":")), *_LIBRARY_FOLDERS]
    folders += [folder for vendor in VENDORS for folder in vendor.opencl_folders]
    libraries = filter(None, (vendor.opencl_library for vendor in VENDORS))
    installed = [name for name in libraries if any(glob.glob(f"{f}/{name}") for f in folders)]
    try:
        mempolicy.set_policy(*mempolicy.get_policy())  # sets what is already set
        refusal = None
    except OSError as error:
        refusal = None if error.errno == errno.ENOSYS else error.strerror
    return HostSetup(
        opencl_installed=tuple(installed),
        opencl_registered=_names(icd.registered(env).values()),
        opencl_named=_names(icd.named(env)),
        memory_policy_error=refusal,
        closed_files=dict(_closed_files()),
    )


def _closed_files() -> Iterator[tuple[str, str]]:
    """Yield each GPU's device file that its permissions close to this user, with its group."""
    for path in sorted([*glob.glob("/dev/kfd"), *glob.glob("/dev/dri/renderD*")]):
        import grp

        with contextlib.suppress(OSError):
            status = os.stat(path)
            in_group = status.st_gid in (os.getegid(), *os.getgroups())
            shift = 6 if status.st_uid == os.geteuid() else 3 if in_group else 0
            # If the permissions allow it and it is refused all the same, a cgroup is the cause.
            is_allowed = status.st_mode >> shift & 0o6 == 0o6 or os.geteuid() == 0
            if not is_allowed and not os.access(path, os.R_OK | os.W_OK):
                try:
                    group = grp.getgrgid(status.st_gid).gr_name
                except KeyError:  # A container may have no name for it.
                    group = str(status.st_gid)
                yield path.removeprefix("/dev/"), group


def _names(libraries: Iterable[str]) -> tuple[str, ...]:
    return tuple(os.path.basename(library.strip()) for library in libraries if library)
