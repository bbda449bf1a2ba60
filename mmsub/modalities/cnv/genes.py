"""The shipped gene table, which `scripts/make_gene_table.py` makes, and finding genes in it."""

import gzip
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from mmsub._util.arrays import Integers, Mask
from mmsub.readers.spelling import some
from mmsub.settings import Texts

UNMEASURED = -128
UNKNOWN_GENE = -1
MAX_GENES = 2000

_COLUMNS = 6
_ARM = re.compile(r"^[^pq]+[pq]", re.MULTILINE)
_ENTREZ = re.compile(r"(\d+)(?:[.,]0+)?")
_SEPARATORS = re.compile(r"[|() ]+")
_ENSEMBL_LENGTH = len("ENSG00000141736")


class GeneTable:
    """Protein-coding genes of chromosomes 1 to 22 and X, in the genome's order."""

    def __init__(self) -> None:
        text = gzip.decompress(Path(__file__).with_name("genes.tsv.gz").read_bytes()).decode()
        cells = text.split("\n", 2)[2].replace("\n", "\t").split("\t")[:-1]
        self.symbols, self.entrez, self.ensembl, self.cytobands, _, self.aliases = (
            cells[column::_COLUMNS] for column in range(_COLUMNS)
        )

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def arms(self) -> dict[str, slice]:
        """The genes of each chromosome arm. They lie together, as the table is in order."""
        sizes = Counter(_ARM.findall("\n".join(self.cytobands)))
        ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        return {arm: slice(end - sizes[arm], end) for arm, end in ends.items()}

    @cached_property
    def _by_symbol(self) -> dict[str, int]:
        return {symbol.upper(): gene for gene, symbol in enumerate(self.symbols)}

    @cached_property
    def _by_alias(self) -> dict[str, int]:
        return _index(self.aliases)

    @cached_property
    def _by_id(self) -> dict[str, int]:
        return _index(self.entrez) | _index(self.ensembl)

    def find(self, name: str) -> int:
        """The gene with this symbol, old symbol or ID, or `UNKNOWN_GENE`."""
        return int(self.identify([[name]])[0][0])

    def are_symbols(self, names: Sequence[str]) -> bool:
        """Whether many of `names` are current symbols. A few samples can be: C2 is one."""
        found = sum(name.upper().partition("|")[0] in self._by_symbol for name in names)
        return found > max(10, len(names) / 4)

    def identify(self, columns: Sequence[Sequence[str]]) -> tuple[Integers, Mask]:
        """The gene that each row's cells name, and whether they did so only by an old symbol.

        An ID counts before a symbol, and a symbol before an old symbol.
        """
        found = np.full((3, len(columns[0])), UNKNOWN_GENE)
        for names in columns:
            # A bare number among symbols is a date that Excel made of one, not an Entrez ID.
            numbers = sum(_ENTREZ.fullmatch(name) is not None for name in names)
            holds_entrez = 2 * numbers >= sum(name not in ("", "NA") for name in names)
            for row, name in enumerate(names):
                parts = [name.upper()] if name.isalnum() else _SEPARATORS.split(name.upper())
                for part in filter(None, parts):
                    if part.startswith("ENSG"):
                        rank, gene = 0, self._by_id.get(part[:_ENSEMBL_LENGTH])
                    elif entrez := _ENTREZ.fullmatch(part):
                        is_id = holds_entrez or len(parts) > 1
                        rank, gene = 0, self._by_id.get(entrez[1]) if is_id else None
                    elif part in self._by_symbol:
                        rank, gene = 1, self._by_symbol[part]
                    else:
                        rank, gene = 2, self._by_alias.get(part)
                    if gene is not None:
                        found[rank, row] = gene
        both = (found[:2] != UNKNOWN_GENE).all(axis=0)
        if 2 * np.count_nonzero(found[0, both] != found[1, both]) > max(20, both.sum()):
            raise ValueError("most genes' IDs and symbols disagree")
        best = (found != UNKNOWN_GENE).argmax(axis=0)
        return found[best, np.arange(found.shape[1])], best == 2


def _index(lists: Sequence[str]) -> dict[str, int]:
    return {name: gene for gene, names in enumerate(lists) if names for name in names.split(",")}


@cache
def gene_table() -> GeneTable:
    return GeneTable()


@cache
def find_genes(names: tuple[str, ...]) -> Integers:
    return np.array([gene_table().find(name) for name in names], dtype=np.intp)


def _known_genes(names: tuple[str, ...]) -> tuple[str, ...]:
    found = find_genes(names)
    if unknown := [name for name, at in zip(names, found, strict=True) if at == UNKNOWN_GENE]:
        raise ValueError(
            f"Unknown genes: {some(unknown, 50)}. Use the symbols of protein-coding genes."
        )
    if len(set(found)) < len(found):
        raise ValueError("A gene is named twice. Remove one.")
    return names


Genes = Annotated[Texts, Field(max_length=MAX_GENES), AfterValidator(_known_genes)]
