"""Built servers with NICs of every kind, as sysfs shows them."""

from tests.helpers import PCI
from topomap import PciAddress
from topomap.testing import build
from topomap.testing.processors import link, put

IDS = {  # class, vendor
    "InfiniBand": (0x020700, 0x15B3),
    "RoCE": (0x020000, 0x15B3),
    "Omni-Path": (0x020800, 0x8086),
    "EFA": (0x020000, 0x1D0F),
    "Slingshot": (0x020000, 0x17DB),
    "Ethernet": (0x020000, 0x8086),
    "wireless": (0x028000, 0x8086),
}


class Server:
    """Each GPU has a switch of its own, unless `shape` says otherwise."""

    def __init__(self, gpus=4, **shape):
        shape = {"gpus_per_switch": 1, "nics_per_switch": 0, "opencl": False} | shape
        self.built = build(gpus=gpus, **shape)
        self.tree, self.bare, self.count = self.built._tree, self.built.load(), 0
        self.tree.add_folder("dev/infiniband")
        self.addresses = {}

    def add(self, name, kind="InfiniBand", *, gpu=None, node=0, rate=400, up=True, **more):
        """A NIC on a GPU's switch, or else on a root complex of `node`."""
        self.count += 1
        self.addresses[name] = address = PciAddress.of(0x100 + self.count, 1, 0, 0)
        above = f"sys/devices/pci{address.domain:04x}:01"
        if gpu is not None:
            node = self.bare.gpus[gpu].numa_nodes[0]
            switch = self.tree.resolve(f"{PCI}/{self.bare.gpus[gpu].pci}/../..")
            above = self._function(
                switch, PciAddress.of(address.domain, 0, 0, 0), node, 0x060400, 1
            )
        folder = self._function(above, address, node, *IDS[kind], more.get("model", 1))
        if "physical" in more:
            physical = self.tree.resolve(f"{PCI}/{self.addresses[more['physical']]}")
            link(self.tree, f"{folder}/physfn", physical)
        if kind in ("Ethernet", "wireless", "Slingshot"):
            self._name(folder, "net", name, operstate="up" if up else "down", speed=rate * 1000)
            if kind == "Slingshot":
                self._name(folder, "cxi", f"cxi{name[-1]}")
                self.tree.add_file(f"dev/cxi{name[-1]}", b"")
            return self
        entry = self._name(folder, "infiniband", name, node_type=more.get("node_type", "1: CA"))
        layer = {"RoCE": "Ethernet", "EFA": "Unknown"}.get(kind, "InfiniBand")
        state = "4: ACTIVE" if up else "1: DOWN"
        put(self.tree, f"{entry}/ports/1", state=state, rate=f"{rate} Gb/sec", link_layer=layer)
        self._name(folder, "infiniband_verbs", f"uverbs{self.count}", ibdev=name)
        if not more.get("withheld"):
            self.tree.add_file(f"dev/infiniband/uverbs{self.count}", b"")
        if "interface" in more:
            self._name(folder, "net", more["interface"], operstate="up" if up else "down")
        return self

    def rails(self, kind="InfiniBand", down=(), **more):
        for gpu in range(len(self.bare.gpus)):
            self.add(f"rail{gpu}", kind, gpu=gpu, up=gpu not in down, **more)
        return self

    def _function(self, above, address, node, code, vendor, model=1):
        folder, cpus = f"{above}/{address}", self.bare.numa_nodes[node].cpus
        ids = {"class": f"0x{code:06x}", "vendor": f"0x{vendor:04x}", "device": f"0x{model:04x}"}
        put(self.tree, folder, **ids, numa_node=node, local_cpulist=cpus)
        link(self.tree, f"{PCI}/{address}", folder)
        return folder

    def _name(self, folder, kind, name, **attributes):
        link(self.tree, f"sys/class/{kind}/{name}", f"{folder}/{kind}/{name}")
        put(self.tree, f"{folder}/{kind}/{name}", **attributes)
        return f"{folder}/{kind}/{name}"

    def load(self, **env):
        return self.built.load(env=env)


def dgx_h100(down=()):
    """Storage adapters that are as fast as the rails, and management Ethernet."""
    server = Server(8).rails(down=down).add("eno3", "Ethernet", rate=10)
    for number in range(4):
        server.add(f"storage{number}", node=number // 2)
    return server


def b200():
    """RoCE rails, and InfiniBand ports that only manage the NVSwitches."""
    server = Server(8).rails("RoCE").add("frontend", "RoCE", rate=200)
    for number in range(4):
        server.add(f"nvswitch{number}", rate=100)
    return server
