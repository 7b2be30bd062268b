"""PCI addresses."""

from __future__ import annotations

import re

from topomap.model.errors import ParseError, quoted

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([01]?[0-9a-f])\.([0-7])")


class PciAddress:
    """A PCI function's address. Addresses sort in the order that lspci lists them.

    Raises ParseError if the text is not an address. The domain may be left out.

    >>> PciAddress("00000000:C1:00.0")
    PciAddress('0000:c1:00.0')
    >>> PciAddress("10001:80:05.0").domain
    65537
    """

    __slots__ = ("_fields", "_text")
    _fields: tuple[int, int, int, int]

    def __init__(self, text: str) -> None:
        match = _ADDRESS.fullmatch(text.strip().lower())
        if not match:
            raise ParseError(f"{quoted(text)} is not a PCI address such as 0000:41:00.0")
        domain, bus, device, function = match.groups("0")
        self._fields = int(domain, 16), int(bus, 16), int(device, 16), int(function)
        self._text = ""  # `__str__` fills this in on first use.

    @classmethod
    def of(cls, domain: int, bus: int, device: int, function: int) -> PciAddress:
        """Return the address that has these four fields.

        >>> PciAddress.of(0, 0x41, 0, 1)
        PciAddress('0000:41:00.1')
        """
        return cls(f"{domain:x}:{bus:x}:{device:x}.{function}")

    @property
    def domain(self) -> int:
        """The PCI domain, which is the 1 of 0001:02:03.4."""
        return self._fields[0]

    @property
    def bus(self) -> int:
        """The bus number, which is the 2 of 0001:02:03.4."""
        return self._fields[1]

    @property
    def device(self) -> int:
        """The device's number on its bus, which is the 3 of 0001:02:03.4."""
        return self._fields[2]

    @property
    def function(self) -> int:
        """The function's number in its device, which is the 4 of 0001:02:03.4."""
        return self._fields[3]

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, PciAddress) else NotImplemented

    def __lt__(self, other: PciAddress) -> bool:
        return self._fields < other._fields

    def __le__(self, other: PciAddress) -> bool:
        return self._fields <= other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __str__(self) -> str:
        self._text = self._text or "{:04x}:{:02x}:{:02x}.{}".format(*self._fields)
        return self._text

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __repr__(self) -> str:
        return f"PciAddress('{self}')"

    def __reduce__(self) -> tuple[type[PciAddress], tuple[str]]:
        return PciAddress, (str(self),)


def as_address(text: str) -> PciAddress | None:
    """Return the address that `text` spells, or None if it is not an address."""
    try:
        return PciAddress(text)
    except ParseError:
        return None
