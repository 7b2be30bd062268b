"""xGMI links between GPUs, from an RCCL dump or an hwloc file."""

from collections import Counter
from collections.abc import Iterator, Mapping

from topomap.model.address import PciAddress
from topomap.model.hardware import HwlocGpus
from topomap.model.parts import PeerLink

_MI200 = 50_000  # MB/s a link, in one direction

_Infos = Mapping[PciAddress | None, Mapping[str, str]]  # the file's notes on each GPU


def from_file(file: HwlocGpus) -> list[PeerLink]:
    """Return the xGMI links that a file records, one for each pair of GPUs."""
    infos = {name.address: name.info for name in file.names if name.prefix == "rsmi"}
    links = [*_from_counts(file, infos), *_from_bandwidths(file, infos)]
    return list({link.ends: link for link in links}.values())


def _from_counts(file: HwlocGpus, infos: _Infos) -> Iterator[PeerLink]:
    """Yield the links that an RCCL dump counts."""
    for (gpu, peer), count in (file.link_counts or {}).items():
        if peer:
            speed = _link_speed(infos.get(gpu, {}).get("gcn", ""))
            ends = frozenset((gpu, peer))
            yield PeerLink(ends=ends, kind="xgmi", width=count, bandwidth=count * speed)


def _from_bandwidths(file: HwlocGpus, infos: _Infos) -> Iterator[PeerLink]:
    """Yield the links in hwloc's matrix of bandwidths."""
    bandwidths = file.bandwidths.get("XGMIBandwidth", {})
    # hwloc gives every pair the same made-up figure. But the two halves of an MI250, which
    # four links join, have one serial number.
    is_made_up = len(set(bandwidths.values())) == 1
    serials = {address: info.get("AMDSerial", "").strip("0") for address, info in infos.items()}
    sharers = Counter(serials.values())
    for (gpu, peer), bandwidth in bandwidths.items():
        serial = serials.get(gpu, "")
        is_one_card = serial and serial == serials.get(peer) and sharers[serial] == 2
        ends = frozenset((gpu, peer))
        if is_made_up and is_one_card:
            yield PeerLink(ends=ends, kind="xgmi", width=4, bandwidth=4 * _MI200)
        else:
            yield PeerLink(ends=ends, kind="xgmi", bandwidth=bandwidth)


def _link_speed(gcn: str) -> int:
    """Return one link's MB/s in one direction, given RCCL's name for the GPU's architecture."""
    name = gcn.removeprefix("gfx")[:3]
    if name in ("910", "90a"):
        return _MI200
    if name >= "940":  # the MI300 and later
        return 64_000
    return 46_000  # The earlier GPUs are 90x.
