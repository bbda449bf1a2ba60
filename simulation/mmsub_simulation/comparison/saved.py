"""Finished steps of a comparison, kept so that a run can resume."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from mmsub._version import __version__
from mmsub.cohort import Cohort
from mmsub.files import check_format_version, replacing
from mmsub.parcel import Parcel

FORMAT_VERSION = 1


class SavedSteps:
    """A step's file is named by a hash of all that decides it, so a stale one is never used."""

    def __init__(self, folder: Path | None, cohort: Cohort) -> None:
        self._folder = folder
        sites = list(cohort.sites or ())
        self._data = hashlib.sha256(repr((__version__, list(cohort.patients), sites)).encode())
        self._data.update(cohort.labels.tobytes())
        for name, inputs in sorted(cohort.inputs.items()):
            self._data.update(repr((name, list(inputs.patients), inputs.layout)).encode())
            self._data.update(inputs.features.tobytes())

    def get(self, key: tuple[object, ...], compute: Callable[[], Parcel]) -> Parcel:
        if self._folder is None:
            return compute()
        digest = self._data.copy()
        digest.update(repr(key).encode())
        path = self._folder / f"{digest.hexdigest()[:32]}.safetensors"
        if not path.exists():
            result = compute()
            with replacing(path) as temporary:
                meta = {**result.meta, "format_version": FORMAT_VERSION}
                Parcel(result.arrays, meta).save(temporary)
        parcel = Parcel.load(path)
        check_format_version(parcel.meta.get("format_version"), FORMAT_VERSION, origin=path)
        return parcel
