"""Finished steps of a comparison, kept so that a run can resume."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from mmsub._util.files import check_format_version, replacing
from mmsub._version import __version__
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle

FORMAT_VERSION = 1


class SavedSteps:
    """A step's file is named by a hash of all that decides it, so a stale one is never used."""

    def __init__(self, folder: Path | None, cohort: Cohort) -> None:
        self._folder = folder
        sites = list(cohort.sites or ())
        self._data = hashlib.sha256(repr((__version__, cohort.digest, sites)).encode())

    def get(self, key: tuple[object, ...], compute: Callable[[], ArrayBundle]) -> ArrayBundle:
        if self._folder is None:
            return compute()
        digest = self._data.copy()
        digest.update(repr(key).encode())
        path = self._folder / f"{digest.hexdigest()[:32]}.safetensors"
        if not path.exists():
            result = compute()
            with replacing(path) as temporary:
                meta = {**result.meta, "format_version": FORMAT_VERSION}
                ArrayBundle(result.arrays, meta).save(temporary)
        bundle = ArrayBundle.load(path)
        check_format_version(bundle.meta.get("format_version"), FORMAT_VERSION, origin=path)
        return bundle
