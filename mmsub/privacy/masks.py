"""Pairwise masks: two sites draw the same stream, one adds it and the other subtracts it."""

import hmac
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mmsub.federation.fixed_point import Words

_FEWEST_NEIGHBOURS = 8
_BLOCK_WORDS = 1 << 15
_ZEROS = memoryview(bytes(8 * _BLOCK_WORDS))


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

    def mask(self, answers: Sequence[tuple[Words, Sequence[str]]], *, round_digest: str) -> None:
        """Mask in place each answer of a round, among the sites that answer that question.

        The digest covers the round's number, its questions and its set of sites, so masks cancel
        only between sites that were asked the very same thing.
        """
        streams: dict[str, CipherContext] = {}
        buffer = np.empty(_BLOCK_WORDS + 2, dtype="<u8")
        buffer_bytes = buffer.data.cast("B")
        for words, participants in answers:
            for peer in neighbours(self._site, participants, colluding_sites=self._colluding_sites):
                if peer not in streams:
                    streams[peer] = self._stream(peer, round_digest)
                combine = np.add if self._site < peer else np.subtract
                for start in range(0, len(words), _BLOCK_WORDS):
                    block = words[start : start + _BLOCK_WORDS]
                    streams[peer].update_into(_ZEROS[: block.nbytes], buffer_bytes)
                    combine(block, buffer[: len(block)], out=block)

    def _stream(self, peer: str, round_digest: str) -> CipherContext:
        if peer not in self._secrets:
            peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(self._peer_keys[peer]))
            derivation = HKDF(SHA256(), 32, salt=self._agreement.encode(), info=b"mmsub mask")
            self._secrets[peer] = derivation.derive(self._key.exchange(peer_key))
        # Each key serves one round, so the counter can start at zero.
        key = hmac.digest(self._secrets[peer], round_digest.encode(), "sha256")
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
