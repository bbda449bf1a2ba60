"""A site's part in a peer's FedAvg. FLARE's environment imports this too, so it needs only NumPy.

One array holds the weights of every modality's multinomial model, so that one job trains them all.
"""

from collections.abc import Mapping

import numpy as np


def train_locally(
    weights: np.ndarray, site: Mapping[str, np.ndarray], *, rate: float, steps: int
) -> np.ndarray:
    """Gradient descent. Weighted by their patients, the sites' losses add up to mmsub's."""
    weights = weights.astype(float)
    for number, own in enumerate(np.split(weights, site["splits"])):
        design, targets = site[f"design{number}"], site[f"targets{number}"]
        for _ in range(steps):
            logits = design @ own
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            residuals = odds / odds.sum(axis=1, keepdims=True) - targets
            gradient = design.T @ residuals / site["patients"]
            gradient[:-1] += site["ridges"][number] * own[:-1]
            own -= rate / site["curvatures"][number] * gradient
    return weights
