"""A hospital's two private keys. They are made here, and never leave."""

from pathlib import Path
from typing import Any, NamedTuple

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from mmsub.errors import MmsubError
from mmsub.files import write_durably

# The node key is in OpenSSH's form, which a stock SuperNode reads too.
_NODE_FILE = "node.key"
_MASK_FILE = "mask.key"


class Keys(NamedTuple):
    node: ec.EllipticCurvePrivateKey
    mask: X25519PrivateKey

    @property
    def public(self) -> dict[str, str]:
        """As they stand on a card."""
        node = self.node.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        mask = self.mask.public_key().public_bytes_raw()
        return {"node_key": node.decode(), "mask_key": mask.hex()}


def make_keys(folder: Path) -> None:
    """Keys that exist are kept: the site may be enrolled with them."""
    folder.mkdir(exist_ok=True, mode=0o700)
    node, mask = ec.generate_private_key(ec.SECP384R1()), X25519PrivateKey.generate()
    unlocked = serialization.NoEncryption()
    fresh = {
        _NODE_FILE: node.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, unlocked),
        _MASK_FILE: mask.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, unlocked),
    }
    for name, content in fresh.items():
        if not (folder / name).exists():
            write_durably(folder / name, content)
    public = load_keys(folder).public["node_key"]
    write_durably(folder / "node.pub", f"{public}\n".encode(), mode=0o644)


def load_keys(folder: Path) -> Keys:
    try:
        node: Any = serialization.load_ssh_private_key((folder / _NODE_FILE).read_bytes(), None)
        mask: Any = serialization.load_pem_private_key((folder / _MASK_FILE).read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError):
        raise MmsubError(
            f"A key in {folder} is missing or damaged. Restore it, or delete the folder, run "
            "`mmsub client init` and enrol again."
        ) from None
    return Keys(node, mask)
