"""The cluster's certificate authority. `shoal.wire.tls` reads what it writes."""

import datetime
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from shoal.model.messages.cluster import Credentials
from shoal.wire.tls import ACCOUNT, ANY_ACCOUNT

# Certificates end by revocation, so that no cluster stops on a date. The margin allows for clocks that are behind.
_MARGIN = datetime.timedelta(days=1)
_LIFETIME = datetime.timedelta(days=30 * 365)
_PEM = serialization.Encoding.PEM


def _subject(role: str, name: str, node: int = 0) -> x509.Name:
    parts = (NameOID.ORGANIZATIONAL_UNIT_NAME, role), (NameOID.COMMON_NAME, name), (NameOID.SERIAL_NUMBER, node)
    return x509.Name([x509.NameAttribute(kind, str(value)) for kind, value in parts if value])


def _draft(
    subject: x509.Name, *, is_authority: bool, serial: int = 0
) -> tuple[x509.CertificateBuilder, ec.EllipticCurvePrivateKey]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    serial = serial or x509.random_serial_number() % 2**62 + 1  # fits SQLite and MessagePack
    draft = x509.CertificateBuilder(None, subject, key.public_key(), serial, now - _MARGIN, now + _LIFETIME)
    return draft.add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True), key


def _key_text(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def new_authority() -> Credentials:
    subject = _subject("authority", "Shoal")
    draft, key = _draft(subject, is_authority=True)
    certificate = draft.issuer_name(subject).sign(key, hashes.SHA256()).public_bytes(_PEM)
    return Credentials(certificate, certificate, _key_text(key))


def issue(
    authority: Credentials, role: str, name: str, accounts: tuple[str, ...] | None = (), node: int = 0, serial: int = 0
) -> tuple[Credentials, int]:
    """Credentials, and their serial number. `node` is that of a node's certificate, with which these are revoked."""
    draft, key = _draft(_subject(role, name, node), is_authority=False, serial=serial)
    if names := [ANY_ACCOUNT] if accounts is None else [ACCOUNT + quote(account) for account in accounts]:
        listed = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(name) for name in names])
        draft = draft.add_extension(listed, critical=False)
    signer = serialization.load_pem_private_key(authority.key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    issuer = x509.load_pem_x509_certificate(authority.certificate).subject
    certificate = draft.issuer_name(issuer).sign(signer, hashes.SHA256())
    return Credentials(authority.certificate, certificate.public_bytes(_PEM), _key_text(key)), certificate.serial_number
