import shutil
from datetime import datetime, timedelta, timezone

import pytest
from cryptography.hazmat.primitives import serialization

from probe_proto import tls as tls_files
from probe_proto.errors import CertificateError, UsageError
from probe_server.commands import certs
from tests.support.authority import Party, tls_folder


@pytest.fixture
def folder(tls, tmp_path):
    return shutil.copytree(tls, tmp_path / "copy")


@pytest.mark.parametrize(("days", "cause"), [(-800, "expired on"), (2, "not valid until")])
def test_dates(tmp_path, days, cause):
    certs.write(tmp_path, since=datetime.now(timezone.utc) + timedelta(days=days))
    with pytest.raises(CertificateError, match=rf"client\.crt .*{cause}"):
        tls_files.load(tmp_path, "client")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ca.crt", r"server\.crt was not issued by .*ca\.crt"),
        ("server.key", r"server\.key is not the key"),
    ],
)
def test_a_file_from_another_set(folder, tmp_path, name, message):
    certs.write(tmp_path)
    shutil.copy(tmp_path / name, folder)
    with pytest.raises(CertificateError, match=message):
        tls_files.load(folder, "server")


def test_the_other_sides_pair(folder):
    for suffix in ("crt", "key"):
        shutil.copy(folder / f"client.{suffix}", folder / f"server.{suffix}")
    with pytest.raises(CertificateError, match="not issued for use by a server"):
        tls_files.load(folder, "server")


@pytest.mark.parametrize("name", ["ca.crt", "client.crt", "client.key"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text()[:100])
    with pytest.raises(CertificateError, match=f"{name} is not a readable"):
        tls_files.load(folder, "client")
    (folder / name).unlink()
    with pytest.raises(UsageError, match=f"{name} is missing"):
        tls_files.load(folder, "client")


def test_an_encrypted_key_gets_the_remedy(folder):
    key = serialization.load_pem_private_key((folder / "client.key").read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"secret")
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    (folder / "client.key").write_bytes(pem)
    with pytest.raises(CertificateError, match="encrypted; put its password in PROBE_KEY_PASSWORD"):
        tls_files.load(folder, "client")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_again_on_windows(tls, folder, encoding):
    for path in folder.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert tls_files.load(folder, "client") == tls_files.load(tls, "client")


@pytest.mark.parametrize("form", ["PKCS8", "TraditionalOpenSSL"])
def test_an_encrypted_key_opens_with_its_password(tmp_path, monkeypatch, form):
    party = Party("me")
    tls_folder(tmp_path, [party], client=party)
    locked = party.key_pem(b"secret", getattr(serialization.PrivateFormat, form))
    (tmp_path / "client.key").write_bytes(locked)
    monkeypatch.setenv("PROBE_KEY_PASSWORD", "wrong")
    with pytest.raises(CertificateError, match="the password does not open"):
        tls_files.load(tmp_path, "client")
    (tmp_path / "password").write_bytes(b"secret\r\n")
    monkeypatch.setenv("PROBE_KEY_PASSWORD_FILE", str(tmp_path / "password"))
    assert tls_files.load(tmp_path, "client").key == party.key_pem()


def test_a_revocation_list_that_cannot_be_relied_on_is_refused(tmp_path):
    authority = Party("authority")
    client = Party("client", authority)
    for crl, cause in (
        (authority.revoke(client), r"client\.crt was revoked on"),
        (authority.revoke(until=-1), r"crl\.pem expired on"),
        (Party("authority").revoke(), "was not signed by"),
        (authority.revoke()[:80], "not a readable PEM revocation list"),
    ):
        with pytest.raises(CertificateError, match=cause):
            tls_files.load(tls_folder(tmp_path, [authority], crl=crl, client=client), "client")
