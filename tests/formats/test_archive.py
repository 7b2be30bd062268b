import gzip
import io
import os
import tarfile

import pytest

import topomap
from tests.helpers import CPU, SERVER, codes
from topomap.testing import build


def pack(path, entries, mode="w:gz"):
    """Each entry is a file's text, or ("link", target)."""
    with tarfile.open(path, mode) as archive:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname, content = tarfile.SYMTYPE, content[1], ""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()))
    return path


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("top", ["", "./", "/", "host/", "./host/"])
def test_layouts(tmp_path, mode, top):
    assert len(topomap.load(pack(tmp_path / "a", {f"{top}{CPU}/online": "0-3"}, mode)).cpus) == 4


@pytest.mark.parametrize("form", ["archive", "folder", "folder, on an old kernel"])
def test_links_never_lead_out_or_round(tmp_path, form, monkeypatch):
    if "old" in form:
        monkeypatch.setattr("topomap.sysfs.inroot.opener", lambda _: None)
    (secret := tmp_path / "secret").write_text("1")
    for target in (str(secret), "../" * 30 + str(secret), "isolated", "a/" * 500):
        entries = {f"{CPU}/online": "0-3", f"{CPU}/isolated": ("link", target)}
        source = pack(tmp_path / "a.tar.gz", entries)
        if form != "archive":
            source = (
                build(cores_per_node=1).remove(f"{CPU}/isolated").write(tmp_path / str(len(target)))
            )
            (source / CPU / "isolated").symlink_to(target)
        assert not topomap.load(source).isolated_cpus


def test_a_fifo_in_a_folder_does_not_hang(tmp_path):
    root = build(cores_per_node=1).remove(f"{CPU}/online").write(tmp_path / "m")
    os.mkfifo(root / CPU / "online")
    assert codes(topomap.load(root)) == ["garbled-attribute"]


def test_bad_files_get_one_line(tmp_path, refused):
    whole = SERVER.read_bytes()
    plain = pack(tmp_path / "p", {f"{CPU}/online": "0-3", "sys/x": "y"}, "w").read_bytes()
    cases = {
        "is empty": b"",
        "not a tar archive": b"hello",
        "truncated": whole[: len(whole) // 2],
        "truncated,": whole[:-4],
        "damaged": whole[:5000] + bytes(100) + whole[5100:],
        "does not end": plain[:1024],
        "not a tar": gzip.compress(b"hello"),
        "does not describe a machine": pack(tmp_path / "n", {"README": "hi"}).read_bytes(),
    }
    for cause, data in cases.items():
        (tmp_path / "bad").write_bytes(data)
        assert cause in refused("devices", "--from", tmp_path / "bad")
    assert "No such file" in refused("devices", "--from", tmp_path / "missing")
    assert "does not describe a machine" in refused("devices", "--from", tmp_path)
    assert "limit" in refused("devices", "--from", "/dev/zero")


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_gigabytes_are_refused(tmp_path, refused, kind):
    member = tarfile.TarInfo("sys/big")
    member.type, member.size = kind, 4 << 30
    bomb = gzip.compress(member.tobuf()) + gzip.compress(bytes(16 << 20)) * 256
    (tmp_path / "bomb").write_bytes(bomb)
    assert "limit of 256 MiB" in refused("devices", "--from", tmp_path / "bomb")


@pytest.mark.parametrize("size", [-512, -(1 << 80), 1 << 80, 2 << 20])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGLINK])
def test_impossible_sizes_in_headers(tmp_path, refused, kind, size):
    first, second = tarfile.TarInfo("sys/a"), tarfile.TarInfo("sys/b")
    second.type, second.size = kind, size
    headers = first.tobuf(tarfile.GNU_FORMAT) + second.tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "bad").write_bytes(headers + bytes(1024))
    assert str(tmp_path) in refused("devices", "--from", tmp_path / "bad")


def test_cpu_numbers_past_the_limit(tmp_path, refused):
    assert "limit" in refused("plan", "--allowed-cpus", "0-99999999999")
    source = pack(tmp_path / "a", {f"{CPU}/cpu999999/online": "1"})
    assert "limit" in refused("show", "--from", source)


def test_sys_may_be_several_folders_down(tmp_path):
    root = build(cores_per_node=2, gpus=2).set("proc/sys/kernel/x", "1").write(tmp_path / "a/b/c/d")
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(root, "./b/c/d")
    assert len(topomap.load(tmp_path / "m.tar").gpus) == len(topomap.load(tmp_path / "a").gpus) == 2


def test_a_repeated_source_gets_a_warning(cli, tmp_path):
    path = build(cores_per_node=1).write(tmp_path / "m")
    assert (
        "other.tar is not read" in cli("cpus", "cpu:0", "--from", "other.tar", "--from", path).err
    )
