"""Replaces what identifies a machine, the same way each time it appears."""

import re
from typing import Any

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# udev's enx0c42a1b2c3d4, rdma-core's rocex525400c0fe123455, and their like.
_HARDWARE_ADDRESS = re.compile(r"(?<=[a-z]x)[0-9a-f]{12,}", re.IGNORECASE)
_KFD_ID = re.compile(r"^((?:unique|hive)_id) (\d{1,20})$", re.MULTILINE)
_GPU_ID = re.compile(r"(?<![0-9a-z])((?:MIG-)?(?:GPU|MIG)-)([0-9a-f][0-9a-f-]*)", re.IGNORECASE)


class Pseudonyms:
    """Pseudonyms are counters, so nothing can be recovered from them."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._gpu_ids: dict[str, str] = {}  # by the real id's hex digits

    def _number(self, secret: str) -> int:
        return self._numbers.setdefault(secret.lower(), len(self._numbers) + 1)

    def _uuid(self, real: str) -> str:
        digits = real.replace("-", "").lower()
        return self._gpu_ids.setdefault(
            digits, f"{self._number(digits):08x}-0000-4000-8000-000000000000"
        )

    def _kfd_id(self, real: int) -> int:
        fake = real and self._number(f"{real:016x}") << 32
        self._gpu_ids[f"{real:016x}"] = f"{fake:016x}"
        return fake

    def text(self, text: str) -> str:
        text = _UUID.sub(lambda match: self._uuid(match[0]), text)
        text = _HARDWARE_ADDRESS.sub(lambda m: f"{self._number(m[0]):0{len(m[0])}x}", text)
        return _KFD_ID.sub(lambda match: f"{match[1]} {self._kfd_id(int(match[2]))}", text)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def group(self, name: str) -> str:
        """A cgroup's name, which may hold a user, a job or a container."""
        return f"group{self._number('/' + name)}"

    def device_list(self, value: str) -> str:
        """A *_VISIBLE_DEVICES value that picks the same devices. Call it after `text`."""

        if "/" in value and not _GPU_ID.search(value):  # A folder may be named after a user.
            return f"/folder{self._number(value)}"

        def replace(match: re.Match[str]) -> str:
            digits = match[2].replace("-", "").lower()
            fits = [fake for real, fake in self._gpu_ids.items() if real.startswith(digits)]
            if not fits:
                return match[1] + (self._uuid(digits) if len(digits) == 32 else "ffffffff")
            return match[1] + (fits[0] if len(fits) == 1 else "0")  # "0" starts every pseudonym

        entries = value.split(",")
        return ",".join(
            _GPU_ID.sub(replace, e) if _GPU_ID.search(e) else self.text(e) for e in entries
        )


class RealNames(Pseudonyms):
    """Replaces nothing. This is for a copy of a file that the user already has."""

    def text(self, text: str) -> str:
        return text

    def device_list(self, value: str) -> str:
        return value
