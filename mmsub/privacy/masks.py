"""Pairwise masks: two sites draw the same stream, one adds it and the other subtracts it."""

import hmac
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mmsub._util.errors import MmsubError
from mmsub._util.parallel import BLOCK_BYTES, in_blocks
from mmsub.federation.fixed_point import Words

_FEWEST_NEIGHBOURS = 8
_WORDS_PER_COUNT = 2
_ZEROS = memoryview(bytes(BLOCK_BYTES))


def neighbours(site: str, participants: Sequence[str], *, colluding_sites: int) -> set[str]:
    """The nearest sites on a ring, so that a site's work does not grow with the study.

    With k neighbours each, the ring stays connected when any k - 1 sites are taken out. Those
    sites and the coordinator then learn only the total of all the others.
    """
    reach = max(_FEWEST_NEIGHBOURS, colluding_sites + 2) // 2
    position = participants.index(site)
    nearest = range(position - reach, position + reach + 1)
    return {participants[index % len(participants)] for index in nearest} - {site}


class Masker:
    """One site's masks. `peer_keys` come from the approved list of sites, not from a message."""

    def __init__(
        self,
        site: str,
        key: X25519PrivateKey,
        peer_keys: Mapping[str, str],
        *,
        agreement: str,
        colluding_sites: int,
    ) -> None:
        self._site = site
        self._key = key
        self._peer_keys = peer_keys
        self._agreement = agreement
        self._colluding_sites = colluding_sites
        self._secrets: dict[str, bytes] = {}

    def partners(self, participants: Sequence[str]) -> set[str]:
        """Raises if no secret can be agreed with one of them."""
        peers = neighbours(self._site, participants, colluding_sites=self._colluding_sites)
        for peer in peers - self._secrets.keys():
            peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(self._peer_keys[peer]))
            derivation = HKDF(SHA256(), 32, salt=self._agreement.encode(), info=b"mmsub mask")
            try:
                self._secrets[peer] = derivation.derive(self._key.exchange(peer_key))
            except ValueError:
                raise MmsubError(
                    f"The mask key of {peer} is not valid. Ask the coordinator to enrol that "
                    "site's card again, and to make a new agreement."
                ) from None
        return peers

    def mask(self, answers: Sequence[tuple[Words, Sequence[str]]], *, round_digest: str) -> None:
        """Mask in place each answer of a round, among the sites that answer that question.

        The digest covers the round's number, its questions and its set of sites, so masks cancel
        only between sites that were asked the very same thing.
        """
        shared = Counter[str]()
        for words, participants in answers:
            peers = self.partners(participants)
            # Each key serves one answer, so its counter can start at zero.
            keys = {
                peer: hmac.digest(
                    self._secrets[peer], f"{round_digest} {shared[peer]}".encode(), "sha256"
                )
                for peer in peers
            }
            shared.update(peers)
            in_blocks(partial(self._mask_block, words, keys), words)

    def _mask_block(self, words: Words, keys: Mapping[str, bytes], block: slice) -> None:
        own, counter = words[block], modes.CTR((block.start // _WORDS_PER_COUNT).to_bytes(16))
        stream = np.empty(len(own) + _WORDS_PER_COUNT, "<u8")
        for peer, key in keys.items():
            cipher = Cipher(algorithms.AES(key), counter).encryptor()
            cipher.update_into(_ZEROS[: own.nbytes], stream.data.cast("B"))
            combine = np.add if self._site < peer else np.subtract
            combine(own, stream[: len(own)], out=own)
