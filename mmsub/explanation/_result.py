"""What `explain` returns."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Explanation:
    """Each table is the content of the CSV file of its name.

    Attributes:
        parts: What each modality, and the bias, adds to each patient's fused logits.
        attributions: What each feature adds to the logits of its modality's own model.
        top_features: The mean attribution among the patients who are called each class.
        regions: The boxes of each slide that move the logits most, with their nuclei.
    """

    predictions: pd.DataFrame
    parts: pd.DataFrame
    attributions: pd.DataFrame
    top_features: pd.DataFrame
    regions: pd.DataFrame
