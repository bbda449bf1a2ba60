"""One modality's data for some patients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmsub._util.arrays import Floats, Integers


@dataclass(frozen=True)
class Inputs:
    """What a modality read: one row for each patient who has it.

    Attributes:
        patients: IDs, as `PatientIds` spells them, each once.
        features: The compact features, patients by features. NaN is a missing value.
        feature_names: A name for each feature. They may come from a file, so they stay at the site.
        layout: Text that is equal at two sites exactly when their features mean the same, such as
            the encoder's settings. It must not depend on any patient. Only its hash is shared.
        details: For each patient, the fuller input that networks take: gene calls, a record's
            values, or the paths of slide files. An object of a class of its own gives a `digest`,
            so that a site notices when it changes.
        weights: The site's own folder with the pretrained encoder, if its data file names one.
        first_layout: `layout` as release 0.1.0 gave it, where that differs. Its models hold this.
        device: Where the site runs networks, if its data file says.
    """

    patients: Sequence[str]
    features: Floats
    feature_names: Sequence[str]
    layout: str = ""
    details: Sequence[Any] = field(default=(), repr=False)
    weights: Path | None = None
    first_layout: str | None = None
    device: str | None = None

    def __len__(self) -> int:
        return len(self.patients)

    def take(self, rows: Integers) -> Inputs:
        return replace(
            self,
            patients=[self.patients[row] for row in rows],
            features=self.features[rows],
            details=[self.details[row] for row in rows] if len(self.details) else (),
        )
