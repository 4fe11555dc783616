import json
import os
import random

import pytest

from fuzz import targets
from probe_proto import codec, spool
from probe_proto.call import Call, Tensor
from probe_proto.errors import WireError
from probe_proto.spool import Manifest, StreamFolder


@pytest.fixture
def folder(tmp_path):
    folder = StreamFolder(tmp_path)
    folder.write_manifest(Manifest({"rank": 1}))
    for offset, data in (0, b"abc"), (3, b"defg"), (7, b"h"):
        folder.write_segment(offset, data)
    return folder


def test_it_reads_from_any_offset_and_frees_only_whole_segments(folder):
    assert [bytes(folder.read(at)) for at in (1, 3, 7, 8, 8)] == [b"bc", b"defg", b"h", b"", b""]
    folder.release(5)
    assert (folder.segments(), folder.checked()) == ([3, 7], 5)


def test_any_cut_or_changed_byte_of_a_segment_is_noticed(folder):
    path = folder.path / spool.segment_name(3)
    good = path.read_bytes()
    for at in range(len(good)):
        for bad in good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
            path.write_bytes(bad)
            with pytest.raises(WireError, match="incomplete or damaged"):
                folder.segment(3)


def test_links_and_pipes_are_not_read(folder):
    (folder.path / spool.segment_name(8)).symlink_to(folder.path / spool.segment_name(0))
    os.mkfifo(folder.path / spool.segment_name(9))
    with pytest.raises(OSError, match="symbolic links"):
        folder.segment(8)
    with pytest.raises(WireError, match="not a plain file"):
        folder.segment(9)


def test_a_manifest_may_gain_keys_but_not_change_format(folder):
    path = folder.path / spool.MANIFEST
    values = json.loads(path.read_text())
    path.write_text(json.dumps({**values, "new": 1, "hello": {"rank": 1, "new": 2}}))
    assert folder.manifest() == Manifest({"rank": 1})
    path.write_text(json.dumps({**values, "format": 2}))
    with pytest.raises(WireError, match="has format 2"):
        folder.manifest()


@pytest.mark.parametrize("depth", [codec.MAX_NESTING + 1, 60])
def test_nesting_has_a_limit_that_spares_the_label(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    header, _ = codec.encode(Call("deep", args=(value,)))
    assert codec.outline(header)[1].operator == "deep"
    with pytest.raises(WireError, match="nested"):
        codec.decode(header, b"")


def test_dimensions_have_a_limit():
    header, _ = codec.encode(Call("x", args=(Tensor("bool", (1,) * 65, (1,) * 65, b"1"),)))
    with pytest.raises(WireError, match="more than 64 dimensions"):
        codec.decode(header, b"1")


def test_the_fuzz_targets_reach_the_decoder_and_survive_damage(tmp_path, monkeypatch):
    decoded, decode, noise = [], codec.decode, random.Random(0)
    monkeypatch.setattr(codec, "decode", lambda *a: decoded.append(decode(*a)) or decoded[-1])
    cases = [(targets.record, seed, ()) for seed in targets.record_seeds()]
    cases += [(targets.spool_folder, seed, (tmp_path,)) for seed in targets.spool_seeds()]
    cases += [(targets.connection, seed, ()) for seed in targets.connection_seeds()]
    for target, seed, more in cases:
        target(seed, *more)
    assert len(decoded) == 10
    for target, seed, more in cases * 200:
        damaged = bytearray(seed)
        damaged[noise.randrange(len(seed))] = noise.randrange(256)
        target(bytes(damaged), *more)
    assert len(decoded) > 300
