"""The coordinator's TLS certificate: making one, and checking one that it brings."""

import ipaddress
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably

_VALID_FOR = timedelta(days=5 * 365)
_PEM = serialization.Encoding.PEM


def make_certificate(host: str, certificate: Path, key: Path) -> str:
    """Write a certificate for `host` and its key, and return the authority that signed it.

    The authority's own key is never stored, so it can sign nothing else.
    """
    signer, own = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = _signed(
        "mmsub authority",
        signer,
        signer,
        [(x509.BasicConstraints(ca=True, path_length=0), True), (signs_only, True)],
    )
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    server = _signed(
        "mmsub coordinator",
        own,
        signer,
        [(x509.SubjectAlternativeName([name]), False), (serves, False)],
    )
    unlocked = serialization.NoEncryption()
    write_durably(key, own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, unlocked))
    write_durably(certificate, server, mode=0o644)
    write_durably(certificate.with_name("authority.pem"), authority, mode=0o644)
    return authority.decode()


def _signed(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    extensions: list[tuple[x509.ExtensionType, bool]],
) -> bytes:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "mmsub authority")]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + _VALID_FOR,
    )
    identifiers = [
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
    ]
    for extension, critical in [*extensions, *identifiers]:
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def check_certificate(host: str, certificate: Path, key: Path, authority: str | None) -> None:
    """Shake hands in memory as a hospital will, so that a fault shows here and not there."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        serving.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise MmsubError(
            f"Cannot use {certificate} with {key}: {error.strerror}. Give a PEM certificate and "
            "its own key, without a password."
        ) from None
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cadata=authority).wrap_bio(down, up, server_hostname=host)
    server = serving.wrap_bio(up, down, server_side=True)
    try:
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        raise MmsubError(
            f"Hospitals would refuse {certificate}: {getattr(error, 'verify_message', error)}. It "
            f"must be in date, name {host}, and include its chain. If a private authority signed "
            "it, give that with --authority."
        ) from None
