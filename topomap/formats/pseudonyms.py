"""Replaces what identifies a machine, the same way each time it appears."""

import re
from typing import Any

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# udev's enx0c42a1b2c3d4, rdma-core's rocex525400c0fe123455, and their like.
_HARDWARE_ADDRESS = re.compile(r"(?<=[a-z]x)[0-9a-f]{12,}", re.IGNORECASE)
_KFD_ID = re.compile(r"^((?:unique|hive)_id) (\d{1,20})$", re.MULTILINE)
_GPU_ID = re.compile(r"(?<![0-9a-z])((?:MIG-)?(?:GPU|MIG)-)([0-9a-f][0-9a-f-]*)", re.IGNORECASE)


class Pseudonyms:
    """Makes up names for one recording. They are counters, so they give nothing away."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._gpu_ids: dict[str, str] = {}  # each GPU's pseudonym, by its real id's hex digits

    def _number(self, secret: str) -> int:
        """Return the number that stands for a secret: 1 for the first one met, and so on."""
        return self._numbers.setdefault(secret.lower(), len(self._numbers) + 1)

    def _uuid(self, real: str) -> str:
        digits = real.replace("-", "").lower()
        return self._gpu_ids.setdefault(
            digits, f"{self._number(digits):08x}-0000-4000-8000-000000000000"
        )

    def _kfd_id(self, real: int) -> int:
        """Return the pseudonym for one of KFD's 64-bit ids. 0 means no id, and stays 0."""
        fake = self._number(f"{real:016x}") << 32 if real else 0
        self._gpu_ids[f"{real:016x}"] = f"{fake:016x}"
        return fake

    def _hardware_address(self, real: str) -> str:
        """Return a pseudonym with as many hex digits as the real address has."""
        return f"{self._number(real):0{len(real)}x}"

    def text(self, text: str) -> str:
        """Return `text` with pseudonyms for its UUIDs, hardware addresses and KFD ids."""
        text = _UUID.sub(lambda match: self._uuid(match[0]), text)
        text = _HARDWARE_ADDRESS.sub(lambda match: self._hardware_address(match[0]), text)
        return _KFD_ID.sub(lambda match: f"{match[1]} {self._kfd_id(int(match[2]))}", text)

    def json(self, value: Any) -> Any:
        """Return a JSON value with `text` applied to all its strings except the keys."""
        if isinstance(value, dict):
            return {key: self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def group(self, name: str) -> str:
        """Return a pseudonym for a cgroup's name, which may hold a user, a job or a container."""
        return f"group{self._number('/' + name)}"

    def device_list(self, value: str) -> str:
        """Return a *_VISIBLE_DEVICES value that picks the same devices by their pseudonyms.

        Call this only after `text` has met the GPUs' ids, since an entry may be the start of one.
        """
        if "/" in value and not _GPU_ID.search(value):  # A folder may be named after a user.
            return f"/folder{self._number(value)}"
        return ",".join(
            _GPU_ID.sub(self._gpu_id, entry) if _GPU_ID.search(entry) else self.text(entry)
            for entry in value.split(",")
        )

    def _gpu_id(self, match: re.Match[str]) -> str:
        """Return a pseudonym for a GPU's id or its start, which may fit one, many or no GPUs."""
        prefix = match[1]
        digits = match[2].replace("-", "").lower()
        fits = [fake for real, fake in self._gpu_ids.items() if real.startswith(digits)]
        if len(fits) == 1:
            return prefix + fits[0]
        if fits:
            return prefix + "0"  # Every pseudonym starts with 0, so this is ambiguous too.
        if len(digits) == 32:
            return prefix + self._uuid(digits)
        return prefix + "ffffffff"  # No pseudonym starts like this.


class RealNames(Pseudonyms):
    """Replaces nothing. This is for a copy of a file that the user already has."""

    def text(self, text: str) -> str:
        return text

    def device_list(self, value: str) -> str:
        return value
