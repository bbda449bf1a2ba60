"""A hospital's one connection: out to the coordinator, through `HTTPS_PROXY` if that is set."""

import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import urlsplit

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from mmsub._util.errors import MmsubError
from mmsub._version import PROTOCOL
from mmsub.deployment.documents import Invitation, split_address
from mmsub.deployment.protocol import HOLD_SECONDS, MAX_REQUEST_BYTES, PROTOCOL_HEADER, protocol_in
from mmsub.federation.refusal import Code
from mmsub_client.flower_internals import Fleet


class Unreachable(MmsubError):
    """It may mend itself, so a node tries again."""


class ProxyTrouble(Unreachable):
    pass


class WrongCertificate(MmsubError):
    pass


class WrongClock(MmsubError):
    pass


class WrongProtocol(MmsubError):
    pass


@contextmanager
def connect(invitation: Invitation, key: EllipticCurvePrivateKey) -> Iterator[Fleet]:
    """Sign in. A failure, then or in the block, comes out with its cause and remedy."""
    address = invitation.address
    try:
        http = httpx.Client(
            verify=ssl.create_default_context(cadata=invitation.authority),
            timeout=httpx.Timeout(2 * HOLD_SECONDS, connect=10),
            limits=httpx.Limits(keepalive_expiry=4 * HOLD_SECONDS),
            headers={PROTOCOL_HEADER: str(PROTOCOL)},
            event_hooks={"response": [_check_protocol, _check_size]},
        )
    except ValueError, ImportError, httpx.InvalidURL:
        raise ProxyTrouble(
            "A proxy variable cannot be used. Set HTTPS_PROXY=http://host:port, and unset "
            "ALL_PROXY."
        ) from None
    with http:
        try:
            fleet = Fleet(address, key, http)
            fleet.activate()
            yield fleet
        except httpx.HTTPStatusError as error:
            raise _refusal(error.response, address) from None
        except httpx.ProxyError as error:
            raise ProxyTrouble(
                f"The proxy did not connect to {address}: {error}. If the coordinator is running, "
                "ask IT to allow CONNECT to that address, and check the password in HTTPS_PROXY."
            ) from None
        except (httpx.HTTPError, ValueError) as error:
            raise _failure(error, address) from None


def _check_protocol(response: httpx.Response) -> None:
    if response.status_code in (httpx.codes.OK, httpx.codes.UPGRADE_REQUIRED):
        theirs = protocol_in(response.headers)
        if code := Code.for_protocols(site=PROTOCOL, coordinator=theirs):
            raise WrongProtocol(f"{code.text} This site has {PROTOCOL}, and it has {theirs}.")


def _check_size(response: httpx.Response) -> None:
    """Called before the body is read."""
    length, headers = response.headers.get("content-length", ""), response.headers
    unbounded = "content-encoding" in headers or "transfer-encoding" in headers
    if unbounded or not length.isdecimal() or int(length) > MAX_REQUEST_BYTES:
        raise ValueError("a response is too large, or does not state its size")


def _refusal(response: httpx.Response, address: str) -> MmsubError:
    if response.status_code == httpx.codes.FORBIDDEN:
        return MmsubError(
            "The coordinator refuses this site's key: it is not enrolled, was revoked, or is left "
            "out of this run. Ask the coordinator."
        )
    # At sign-in the key is known and the signature good, which leaves only its time.
    if response.status_code == httpx.codes.UNAUTHORIZED and "activate" in response.url.path:
        return WrongClock(
            f"The coordinator refuses this machine's clock, which says {formatdate(usegmt=True)}. "
            f"Its own says {response.headers.get('date')!r}. Run `timedatectl set-ntp true` on "
            "whichever is wrong."
        )
    return Unreachable(
        f"{address} answered with HTTP status {response.status_code}, as it can while it restarts."
    )


def _failure(error: BaseException, address: str) -> MmsubError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return WrongCertificate(
            f"The certificate at {address} is refused: {cause.verify_message}. Ask the coordinator "
            "for its current invitation, check this machine's date, and have IT exempt the "
            "address from TLS inspection."
        )
    reason, proxy = str(error).rstrip(".") or type(error).__name__, proxy_for(address)
    if proxy and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ProxyTrouble(f"Cannot connect through {proxy}: {reason}. Check HTTPS_PROXY.")
    return Unreachable(
        f"Cannot reach {address}: {reason}. Check that the coordinator is running, and that the "
        "firewall lets this machine dial it, or set HTTPS_PROXY."
    )


def proxy_for(address: str) -> str | None:
    """The proxy's host and port, without its password."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(split_address(address)[0]):
        return None
    # The password goes first, because one with a slash in it would pass for a host.
    address = proxy.rpartition("@")[2]
    return urlsplit(address if "//" in address else f"//{address}").netloc
