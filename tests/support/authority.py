"""TLS folders as other tools make them: with an authority that can revoke, or with none."""

from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

PEM = serialization.Encoding.PEM


def day(number):
    return datetime.now(timezone.utc) + timedelta(days=number)


class Party:
    """A key and its certificate, which is self-signed if there is no `issuer`."""

    def __init__(self, name, issuer=None, hosts=(), until=9, key=None, authority=False):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        signer, serial = issuer or self, x509.random_serial_number()
        builder = x509.CertificateBuilder(
            signer.name, self.name, self.key.public_key(), serial, day(-9), day(until)
        ).add_extension(x509.BasicConstraints(authority or issuer is None, None), critical=True)
        if hosts:
            names = x509.SubjectAlternativeName(map(x509.DNSName, hosts))
            builder = builder.add_extension(names, critical=False)
        digest = None if isinstance(signer.key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
        self.certificate = builder.sign(signer.key, digest)
        self.pem = self.certificate.public_bytes(PEM)

    def key_pem(self, password=None, form=serialization.PrivateFormat.PKCS8):
        lock = password and serialization.BestAvailableEncryption(password)
        return self.key.private_bytes(PEM, form, lock or serialization.NoEncryption())

    def revoke(self, *parties, until=9):
        entries = [
            x509.RevokedCertificateBuilder(party.certificate.serial_number, day(-2)).build()
            for party in parties
        ]
        builder = x509.CertificateRevocationListBuilder(self.name, day(-2), day(until), [], entries)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)


def tls_folder(path, trusted, password=None, crl=None, **sides):
    path.mkdir(exist_ok=True)
    (path / "ca.crt").write_bytes(b"".join(party.pem for party in trusted))
    for side, party in sides.items():
        (path / f"{side}.crt").write_bytes(party.pem)
        (path / f"{side}.key").write_bytes(party.key_pem(password))
        (path / f"{side}.key").chmod(0o600)
    if crl:
        (path / "crl.pem").write_bytes(crl)
    return path
