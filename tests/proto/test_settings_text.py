"""Ranks, addresses and config.json, as people write them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_proto import config, files
from probe_proto.address import Address, parse_address
from probe_proto.errors import UsageError
from probe_proto.indices import Indices


@pytest.mark.parametrize(
    "text", ["0,2-3", " 0, 2 - 3 ", "0\uff0c2\u20133", [0, "2-3"], (3, 2, "0")]
)
def test_spellings_of_indices(text):
    assert [n for n in range(9) if n in Indices.parse(text, "ranks")] == [0, 2, 3]


@pytest.mark.parametrize("text", ["", "3-1", "-1", "a", "1-", "1.5", [True], [[1]], {"0": 1}])
def test_bad_indices_name_the_setting(text):
    with pytest.raises(UsageError, match=r"^--ranks: .* like 0,2-3"):
        Indices.parse(text, "--ranks")


@given(st.sets(st.integers(0, 40), min_size=1))
def test_indices_read_back(numbers):
    indices = Indices.parse(str(Indices.parse(numbers, "")), "")
    assert set(indices.listed()) == numbers
    assert indices.ends_before(max(numbers) + 1) and not indices.ends_before(max(numbers))


def test_no_indices_mean_all():
    assert 10**9 in Indices.parse([], "") and not Indices().ends_before(10**9)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("gpu-1", "gpu-1", 59208),
        ("10.0.0.1:7", "10.0.0.1", 7),
        ("::1", "::1", 59208),
        ("[::1]:7", "::1", 7),
    ],
)
def test_addresses(text, host, port):
    assert parse_address(text, "") == Address(host, port)


@pytest.mark.parametrize(
    "text", ["", "a:0", "a:65536", "a:x", "a b", "http://a", "1.2.3.999", ":1"]
)
def test_bad_addresses(text):
    with pytest.raises(UsageError, match=r"^--server"):
        parse_address(text, "--server")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gbk"])
def test_config_reads_in_any_encoding_and_case(tmp_path, encoding):
    text = json.dumps({"Tensor": {"TLS_Path": "证书"}}, ensure_ascii=False, indent=1)
    (tmp_path / "c").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert config.load(tmp_path / "c").section("tensor").text("tls_path") == "证书"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"a": 1,,}', "line 2, column 8"),
        ("[]", "one JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"step": [1], "Step": [2]}', "set twice"),
    ],
    ids=["syntax", "list", "deep", "twice"],
)
def test_a_broken_config_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(UsageError, match=rf"c\.json.*{cause}"):
        config.load(tmp_path / "c.json")


def test_a_misspelt_key_gets_the_nearest(tmp_path):
    (tmp_path / "c").write_text('{"stpe": [1], "dump_path": "x"}')
    (remark,) = config.load(tmp_path / "c").remarks()
    assert "stpe" in remark and "did you mean step?" in remark


def loaded(tmp_path, content):
    (tmp_path / "c").write_bytes(content)
    return config.load(tmp_path / "c")


@pytest.mark.parametrize("name", ["résultats", "März"])
def test_a_name_in_a_guessed_encoding_is_shown(tmp_path, name):
    text = f'{{"task": "statistics", "dump_path": "{name}"}}'
    file = loaded(tmp_path, text.encode("cp1252"))
    (remark,) = file.remarks()
    assert file.text("dump_path") in remark and "save the file as UTF-8" in remark
    file = loaded(tmp_path, text.encode())
    assert (file.text("dump_path"), list(file.remarks())) == (name, [])


def test_keys_without_effect_say_so_if_they_ask_for_something(tmp_path):
    file = loaded(tmp_path, b'{"seed": 1234, "is_deterministic": true, "async_dump": false}')
    seed, deterministic = file.remarks()
    assert "seed has no effect" in seed and "seed_all(seed, mode=True)" in deterministic
    section = loaded(tmp_path, b'{"free_benchmark": {"if_preheat": true}}')
    assert "if_preheat has no effect" in next(section.section("free_benchmark").remarks())


@pytest.mark.parametrize("password", ["%5]k.dP8~?~Jsr", "E~&_", "pMärzQ!x9#\n"])
def test_a_password_is_not_taken_for_another_encoding(password):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        assert files.decode(password.encode(encoding), files.CERTAIN).text == password
