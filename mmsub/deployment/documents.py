"""The three files that a coordinator and its hospitals hand each other. All are public."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator, StringConstraints, model_validator

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably
from mmsub._util.stored import read_stored_json, stored_json
from mmsub._version import __version__
from mmsub.federation.agreement import Agreement, SiteCard
from mmsub.settings import Settings, parse_settings
from mmsub.study import Study

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 8 << 20
DEFAULT_PORT = 9443
# A job goes by this much of its fingerprint.
ID_LENGTH = 12
_HOST = "[a-z0-9._:-]+"


def split_address(address: str) -> tuple[str, int]:
    bare = address.strip().lower().removeprefix("https://").removesuffix("/")
    with suppress(ValueError):
        parts = urlsplit(f"//{bare}")
        host, port = parts.hostname or "", DEFAULT_PORT if parts.port is None else parts.port
        if parts.netloc == bare and "@" not in bare and port and re.fullmatch(_HOST, host):
            return host, port
    raise MmsubError(f"{address!r} is not an address. Write it as host.example.org:9443.")


def _whole_address(address: str) -> str:
    host, port = split_address(address)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("A site's name must be one line of printable text. Choose another.")
    return name


def _certificates(text: str) -> str:
    """Only the certificates of a PEM file, so that a private key beside them is not passed on."""
    try:
        found = x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise ValueError("This is not a certificate in PEM form. Check the file.") from None
    return "".join(one.public_bytes(serialization.Encoding.PEM).decode() for one in found)


Address = Annotated[str, AfterValidator(_whole_address)]
Authority = Annotated[str, AfterValidator(_certificates)]
SiteName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(_printable),
]


def node_public_key(card: SiteCard) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(card.node_key.encode())
    except ValueError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("A node_key is damaged. Ask that hospital for its card again.")
    return key


class Document(Settings):
    """A JSON file with a format version. `what` names it in errors."""

    what: ClassVar[str]
    # The remedy for damage to a party's own record, which has a digest. What is handed over has
    # none: the agreement's fingerprint vouches for it.
    if_damaged: ClassVar[str] = ""

    def save(self, path: Path) -> Path:
        values = {"kind": type(self).__name__, "mmsub": __version__, **self.model_dump(mode="json")}
        content = stored_json(values, FORMAT_VERSION, digest=bool(self.if_damaged))
        write_durably(path, content, mode=0o644)
        return path

    @classmethod
    def load(cls, path: Path | str) -> Self:
        values = read_stored_json(
            Path(path),
            FORMAT_VERSION,
            what=cls.what,
            remedy=cls.if_damaged or "Get it again.",
            max_bytes=MAX_DOCUMENT_BYTES,
        )
        if values.pop("kind", None) != cls.__name__:
            raise MmsubError(f"{path} is not {cls.what}. Check that it is the right file.")
        values.pop("mmsub", None)
        return parse_settings(cls, values, origin=path)


class Invitation(Document):
    """From the coordinator. Without an `authority`, a hospital trusts those of its system."""

    what = "an invitation from `mmsub server init`"

    address: Address
    authority: Authority | None
    study: Study


class Card(Document):
    """From a hospital: its name, public keys, modalities and consents."""

    what = "a hospital's card from `mmsub client init`"

    name: SiteName
    site: SiteCard

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        node_public_key(self.site)
        return self


class Proposal(Document):
    """From the coordinator, once it has the cards: what each hospital is asked to approve."""

    what = "an agreement from `mmsub server propose`"

    agreement: Agreement

    @model_validator(mode="after")
    def _check_sites(self) -> Self:
        for name in self.agreement.sites:
            _printable(name)
        check_distinct(self.agreement.sites)
        return self


def check_distinct(sites: dict[str, SiteCard]) -> None:
    """One hospital under two names would count twice toward every floor."""
    owners: dict[object, str] = {}
    for name, card in sites.items():
        for mark in (name.casefold(), card.mask_key, node_public_key(card).public_numbers()):
            if (owner := owners.setdefault(mark, name)) != name:
                raise MmsubError(
                    f"{name!r} has the name or a key of {owner!r}. Each hospital needs its own, "
                    "from `mmsub client init` in a folder of its own."
                )


def results_folder(folder: Path, agreement: Agreement) -> Path:
    """Each job has its own, so that none replaces an earlier model."""
    return folder / "results" / agreement.fingerprint[:ID_LENGTH]
