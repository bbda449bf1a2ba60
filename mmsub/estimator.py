"""The pooled recipe as a scikit-learn classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import NO_LABEL, Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.federation.runner import SingleSite
from mmsub.federation.site import Site
from mmsub.inputs import Inputs
from mmsub.jobs.train import Train
from mmsub.learning.base import model_of
from mmsub.readers.spelling import some
from mmsub.study import Study, StudyLike, load_study

_SEPARATOR, _ONLY_MODALITY = ": ", "features"


def read_features(study: StudyLike, data: DataLike) -> tuple[pd.DataFrame, pd.Series]:
    """The `X` and `y` of a data file's labelled patients. A column is "modality: feature"."""
    study = load_study(study)
    cohort = read_cohort(study, data, for_training=True)
    tables = [
        pd.DataFrame(
            own.features, list(own.patients), [name + _SEPARATOR + f for f in own.feature_names]
        )
        for name, own in cohort.inputs.items()
    ]
    labels = pd.Series(np.array(study.classes)[cohort.labels], list(cohort.patients), name="label")
    return pd.concat(tables, axis=1).reindex(labels.index), labels


class SubtypeClassifier(ClassifierMixin, BaseEstimator):
    """A linear model for each modality, the fusion and the calibration, all at one site.

    NaN is a missing value. A patient lacks a modality if all of its columns are NaN, and one who
    lacks them all gets the class shares.

    Args:
        study: Gives the classes, penalties, fusion and seed. By default, the default recipe.
        modalities: Each modality's columns, by name or position. By default they are told from
            names such as those of `read_features`, or else all columns are one modality.

    Attributes:
        model_: The trained model. It takes these columns, not a data file.
    """

    def __init__(
        self,
        study: StudyLike | None = None,
        *,
        modalities: Mapping[str, Sequence[str | int]] | None = None,
    ) -> None:
        self.study = study
        self.modalities = modalities

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        # Inner folds come from IDs, so these give the model that `simulate` would.
        has_ids = isinstance(X, pd.DataFrame) and X.index.is_unique
        ids = [str(own) for own in X.index] if has_ids else None
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        self.classes_, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds only one class, and training needs two.")
        self.class_shares_, self.columns_ = counts / len(y), self._columns()
        study = self._study()
        known = study.classes if self.study is None else [str(own) for own in self.classes_]
        if sorted(known) != sorted(study.classes):
            raise MmsubError(
                f"y has the classes {some(known)}, and the study {some(study.classes)}."
            )
        self.positions_ = np.array([study.classes.index(name) for name in known])
        cohort = self._cohort(X, self.positions_[labels], ids)
        held = [name for name, inputs in cohort.inputs.items() if len(inputs)]
        cohort = cohort.select(cohort.present(held).sum(axis=1) > 0, held)
        self.model_ = Train().run(SingleSite(Site("pooled", study, cohort))).model
        return self

    def predict_proba(self, X: Any) -> Floats:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64, ensure_all_finite="allow-nan")
        outputs = self.model_.outputs(self._cohort(X, np.full(len(X), NO_LABEL)))
        probabilities = self.model_.probabilities(outputs)[:, self.positions_]
        return np.where(np.isnan(probabilities), self.class_shares_, probabilities)

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _columns(self) -> dict[str, list[int]]:
        names = list(getattr(self, "feature_names_in_", ()))
        if self.modalities is not None:
            known: dict[str | int, int] = {at: at for at in range(self.n_features_in_)}
            known |= {name: at for at, name in enumerate(names)}
            if unknown := [c for own in self.modalities.values() for c in own if c not in known]:
                raise MmsubError(f"modalities names {some(unknown)}, which X has no column for.")
            return {name: [known[c] for c in own] for name, own in self.modalities.items()}
        if not names or not all(_SEPARATOR in name for name in names):
            return {_ONLY_MODALITY: list(range(self.n_features_in_))}
        found: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            found.setdefault(name.partition(_SEPARATOR)[0], []).append(at)
        return found

    def _study(self) -> Study:
        """A pipeline may have changed the columns, so each modality becomes a plain table."""
        sections: dict[str, Any] = {
            name: {"kind": "table", "optional": True} for name in self.columns_
        }
        if self.study is None:
            # Nothing leaves this process, so there is no floor but against one patient's feature.
            classes = [f"class {number}" for number in range(len(self.classes_))]
            values = {"classes": classes, "privacy": {"min_patients": 2}}
            return load_study(values | {"modalities": sections})
        study = load_study(self.study)
        if study.privacy.epsilon is not None:
            raise MmsubError(
                "The estimator adds no noise. Remove privacy.epsilon, or use evaluate."
            )
        for name, section in sections.items():
            if name not in study.modalities:
                raise MmsubError(
                    f"The study has no modality {name!r}. Give `modalities`, or keep the column "
                    "names of read_features, with set_output(transform='pandas') in a pipeline."
                )
            if not model_of(study, name).is_linear:
                raise MmsubError(
                    f"The estimator takes linear models, unlike {name}'s. Use evaluate."
                )
            section["model"] = study.modalities[name].model
        return load_study(dict(study) | {"modalities": sections})

    def _cohort(self, X: Floats, labels: Integers, ids: list[str] | None = None) -> Cohort:
        ids, inputs = ids or [str(row) for row in range(len(X))], {}
        for name, columns in self.columns_.items():
            own = Inputs(ids, X[:, columns], [str(column) for column in columns])
            inputs[name] = own.take(np.flatnonzero(~np.isnan(own.features).all(axis=1)))
        return Cohort(ids, labels, inputs)
