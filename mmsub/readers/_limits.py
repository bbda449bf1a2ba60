"""Limits on how far a file may expand."""

from mmsub.errors import MmsubError

# Real copy-number calls shrink about 100 times.
MAX_EXPANSION = 400
ANY_EXPANSION_BYTES = 32 << 20


def check_size(size: int, max_bytes: int, origin: object) -> None:
    if size > max_bytes:
        raise MmsubError(
            f"{origin} expands past the limit of {max_bytes >> 20:,} MB for such a table. "
            "Keep only the rows and columns that the study needs."
        )


def check_expansion(size: int, packed_size: int, origin: object) -> None:
    if size > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed_size):
        raise MmsubError(
            f"{origin} expands past the limit of {MAX_EXPANSION} times its size. "
            "If it really is a table, save it as plain CSV."
        )
