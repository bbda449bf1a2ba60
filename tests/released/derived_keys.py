"""Keys that follow from a made-up hospital's name, so that none is stored. They protect nothing."""

import hashlib

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def write_keys(hospital):
    """Fill `keys/` in a hospital's folder, in the release's formats."""
    seed = hashlib.sha256(hospital.name.encode()).digest()
    node = ec.derive_private_key(int.from_bytes(seed), ec.SECP384R1())
    mask = X25519PrivateKey.from_private_bytes(seed)
    (hospital / "keys").mkdir(parents=True, mode=0o700)
    for name, key, form in (
        ("node.key", node, PrivateFormat.OpenSSH),
        ("mask.key", mask, PrivateFormat.PKCS8),
    ):
        path = hospital / "keys" / name
        path.touch(0o600)
        path.write_bytes(key.private_bytes(Encoding.PEM, form, NoEncryption()))
