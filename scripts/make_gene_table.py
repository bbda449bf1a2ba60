"""Make the gene table that mmsub ships, from NCBI Gene data in Bioconductor's org.Hs.eg.db.

apt-get download r-bioc-org.hs.eg.db && dpkg-deb -x r-bioc-org.hs.eg.db_*.deb unpacked
python scripts/make_gene_table.py $(find unpacked -name org.Hs.eg.sqlite)
"""

import argparse
import gzip
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

OUTPUT = Path(__file__).parents[1] / "mmsub" / "modalities" / "cnv" / "genes.tsv.gz"
# Y is left out: whether it is there tells the patient's sex, not the tumour's state.
CHROMOSOMES = [*map(str, range(1, 23)), "X"]
# GRCh38 has false copies of some genes of 21q on 21p, so the last of several places is taken.
GENES = """
    SELECT _id, symbol, gene_id, cytogenetic_location, seqname, MAX(ABS(start_location))
    FROM genes JOIN gene_info USING (_id) JOIN genetype USING (_id)
    JOIN cytogenetic_locations USING (_id) JOIN chromosome_locations USING (_id)
    WHERE gene_type = 'protein-coding'
    GROUP BY _id, cytogenetic_location, seqname
"""


def unambiguous(pairs: Iterable[tuple[int, str]]) -> dict[int, list[str]]:
    """Each gene's names, without those that another gene also has."""
    owners = defaultdict(set)
    for gene, name in pairs:
        owners[name.upper()].add(gene)
    names = defaultdict(list)
    for name, genes in sorted(owners.items()):
        if len(genes) == 1 and re.fullmatch(r"[A-Z][A-Z0-9.-]+", name):
            names[genes.pop()].append(name)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path, help="org.Hs.eg.sqlite")
    database = sqlite3.connect(f"file:{parser.parse_args().database}?mode=ro", uri=True)
    genes = {
        gene: (CHROMOSOMES.index(chromosome), band[len(chromosome)], start, symbol, entrez, band)
        for gene, symbol, entrez, band, chromosome, start in database.execute(GENES)
        if chromosome in CHROMOSOMES and re.match(f"{chromosome}[pq]", band)
    }
    # The alias table lists current symbols too, so an alias that is one of those drops out.
    aliases = unambiguous(database.execute("SELECT _id, alias_symbol FROM alias"))
    ensembl = unambiguous(
        pair for pair in database.execute("SELECT _id, ensembl_id FROM ensembl") if pair[0] in genes
    )
    (date,) = database.execute("SELECT value FROM metadata WHERE name = 'EGSOURCEDATE'").fetchone()
    lines = [
        f"# NCBI Gene of {date}: protein-coding genes, in the order of GRCh38.",
        "symbol\tentrez\tensembl\tcytoband\tstart\taliases",
    ]
    for gene in sorted(genes, key=genes.__getitem__):
        *_, start, symbol, entrez, band = genes[gene]
        others = ",".join(name for name in aliases[gene] if name != symbol.upper())
        lines.append(f"{symbol}\t{entrez}\t{','.join(ensembl[gene])}\t{band}\t{start}\t{others}")
    OUTPUT.write_bytes(gzip.compress("\n".join([*lines, ""]).encode(), mtime=0))
    print(f"Wrote {len(genes):,} genes to {OUTPUT}")


if __name__ == "__main__":
    main()
