import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import probe_proto
from probe_proto import codec, stream
from probe_proto.call import Call, Site, Symbol, Tensor
from probe_proto.collectives import Kind, Part, Sketch, runs_of
from probe_proto.errors import WireError
from probe_proto.replicas import Replica

sizes = st.integers(0, 2**40)
tensors = st.integers(0, 4).flatmap(
    lambda rank: st.builds(
        Tensor,
        dtype=st.sampled_from(["bfloat16", "bool", "complex64", "float8_e5m2"]),
        shape=st.tuples(*[sizes] * rank),
        strides=st.tuples(*[sizes] * rank),
        data=st.binary(max_size=40),
        storage=st.integers(0, 9),
        offset=sizes,
        requires_grad=st.booleans(),
    )
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.complex_numbers(allow_nan=False)
    | st.text()
    | st.builds(Symbol, st.text(), st.text())
)
values = st.recursive(
    scalars | tensors, lambda v: st.lists(v) | st.lists(v).map(tuple), max_leaves=6
)
calls = st.builds(
    Call,
    operator=st.text(),
    site=st.builds(Site, sizes, st.text(), st.booleans(), st.text(), st.text()),
    schema=st.text(),
    args=st.lists(values, max_size=3).map(tuple),
    kwargs=st.dictionaries(st.text(), values, max_size=2),
    result=values,
    precision=st.dictionaries(st.text(), st.text(), max_size=2),
    stray_bytes=sizes,
)
checksums = st.lists(st.integers(0, 2**64 - 1), max_size=3).map(tuple)
sketches = st.builds(Sketch, st.text(), sizes, st.integers(-1, 9), *[st.binary()] * 3, st.just(0.5))
parts = st.builds(
    Part,
    group=st.text(),
    count=sizes,
    members=st.lists(st.integers(0, 9999), min_size=2, max_size=9, unique=True).map(runs_of),
    index=st.integers(0, 1),
    kind=st.sampled_from(Kind),
    sent=checksums,
    received=checksums,
    inputs=st.lists(sketches, max_size=2).map(tuple),
    touched=st.text(),
    raced=st.booleans(),
)
calls |= st.builds(
    Call,
    operator=st.text(),
    part=parts,
    replica=st.sampled_from([None, Replica(("a", "b"), (0, 2**64 - 1), False, (1, 2, 3, 4))]),
    since=st.floats(0, 2e9),
)


def round_trip(call):
    header, buffers = codec.encode(call)
    return codec.decode(header, b"".join(buffers))


@given(calls)
def test_a_call_survives_the_wire(call):
    decoded = round_trip(call)
    assert decoded == call
    assert [type(value) for value in decoded.args] == [type(value) for value in call.args]


@pytest.mark.parametrize("members", [(), (range(1),), (range(0), range(2)), (range(1 << 21),)])
def test_a_part_that_does_not_fit_its_members_is_refused(members):
    header, _ = codec.encode(Call("x", part=Part("g", 0, members, 1, "send")))
    with pytest.raises(WireError, match="does not fit the members"):
        codec.outline(header)


def test_an_argument_given_twice_is_sent_once():
    tensor = Tensor("uint8", (3,), (1,), b"abc")
    after = Tensor("uint8", (3,), (1,), b"xyz")
    call = Call("aten.add_.Tensor", args=(tensor, tensor), result=after, writes={0: after})
    assert codec.encode(call)[1] == [b"abc", b"xyz"]
    assert round_trip(call) == call


def test_a_file_name_that_is_not_utf8_is_sent():
    assert round_trip(Call("x", Site(source="\udcff.py:1"))).site.source == "\\udcff.py:1"


@given(calls, st.data())
def test_damage_is_refused_or_harmless(call, data):
    header, buffers = codec.encode(call)
    damaged = bytearray(header)
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(codec.decode(damaged, b"".join(buffers)), Call)
    except WireError as error:
        assert str(error)


def test_a_short_payload_is_refused():
    header, _ = codec.encode(Call("x", args=(Tensor("uint8", (3,), (1,), b"abc"),)))
    with pytest.raises(WireError, match="lists 3 bytes, but brings 2"):
        codec.decode(header, b"ab")


@given(st.lists(st.tuples(st.binary(max_size=9), st.binary(max_size=30))), st.integers(1, 50))
def test_a_stream_may_be_cut_anywhere(records, size):
    data = b"".join(b"".join(stream.frame(header, [payload])) for header, payload in records)
    reader = stream.Reader(offset=100, payload_limit=20)
    found = [r for at in range(0, len(data), size) for r in reader.feed(data[at : at + size])]
    kept = [(header, payload if len(payload) <= 20 else None) for header, payload in records]
    assert [(record.header, record.payload) for record in found] == kept
    assert not found or found[-1].end == 100 + len(data)


def test_a_huge_header_is_refused_before_it_arrives():
    with pytest.raises(WireError, match="header is over"):
        list(stream.Reader().feed(stream.PREFIX.pack(2**31, 0)))


def test_the_descriptor_is_compiled_from_the_proto_file(tmp_path):
    folder = Path(probe_proto.__file__).parent
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-I.",
        f"-o{tmp_path / 'd'}",
        "probe.proto",
    ]
    subprocess.run(command, cwd=folder, check=True)
    assert (tmp_path / "d").read_bytes() == (folder / "probe.desc").read_bytes()
