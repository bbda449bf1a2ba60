"""From a site's data file to its cohort."""

from mmsub.settings import DataPath

__all__ = ["DataPath"]
