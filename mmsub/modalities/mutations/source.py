"""The section of a data file that names mutations."""

from mmsub.readers.sources import TableSource
from mmsub.settings import DataPath, Texts


class MafSource(TableSource):
    """A MAF file, or a folder with one for each sample.

    Attributes:
        sequenced: Lists the samples that were sequenced, so that one with no row has no mutation.
        panel: The genes that were tested, if not the whole exome.
    """

    sequenced: DataPath | None = None
    panel: Texts = ()
