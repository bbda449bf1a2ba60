"""Make the tables of gene positions and chromosomes that mmsub ships, for hg19 and hg38.

The folder holds UCSC's RefSeq genes and cytobands, as packaged for GISTIC2, with starts from 0:
genes_BUILD.tsv.gz (symbol, entrez, chromosome, start, end) and bands_BUILD.tsv.gz (chromosome,
start, end, band).

python scripts/make_build_tables.py FOLDER
"""

import argparse
from pathlib import Path

import pandas as pd

from mmsub.modalities.cnv import builds
from mmsub.modalities.cnv.genes import gene_table

OUTPUT = Path(builds.__file__).parent
# A longer row spans several copies of its gene, so its middle lies in none of them.
LONGEST_GENE = 3_000_000


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", dtype={"chromosome": str, "entrez": str})


def gene_middles(rows: pd.DataFrame) -> pd.Series:
    """In the gene table's order, with 0 for a gene that the build does not place."""
    table = gene_table()
    genes = pd.DataFrame({"symbol": table.symbols, "entrez": table.entrez})
    genes["chromosome"] = pd.Series(table.cytobands).str.extract("(.+?)[pq]")[0]
    rows = rows[rows.end - rows.start <= LONGEST_GENE].assign(middle=(rows.start + rows.end) // 2)
    by_id, by_symbol = (
        genes.join(rows.groupby([key, "chromosome"]).middle.first(), on=[key, "chromosome"]).middle
        for key in ("entrez", "symbol")
    )
    return by_id.fillna(by_symbol).fillna(0).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    middles, chromosomes = {}, {}
    for build in builds.BUILDS:
        middles[build] = gene_middles(read(folder / f"genes_{build}.tsv.gz"))
        bands = read(folder / f"bands_{build}.tsv.gz")
        short_arms = bands[bands.band.str.contains("p", na=False)]
        chromosomes[f"{build}_length"] = bands.groupby("chromosome").end.max()
        chromosomes[f"{build}_centromere"] = short_arms.groupby("chromosome").end.max()
    packing = {"method": "gzip", "mtime": 0}
    pd.DataFrame(middles).to_csv(
        OUTPUT / "gene_middles.tsv.gz", sep="\t", index=False, compression=packing
    )
    table = pd.DataFrame(chromosomes).loc[list(builds.CHROMOSOMES)].astype(int)
    table.to_csv(OUTPUT / "chromosomes.tsv", sep="\t")


if __name__ == "__main__":
    main()
