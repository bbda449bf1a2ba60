"""The study file and its sections."""

from mmsub.study.schema import Study, StudyLike, load_study

__all__ = ["Study", "StudyLike", "load_study"]
