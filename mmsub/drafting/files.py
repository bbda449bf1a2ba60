"""Writing a study file and a data file for a user to read and edit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mmsub.files import check_outputs, write_text

STUDY_HEADER = (
    "A draft. Every site gets this file, so read it before you share it. Check each field's type,",
    "add other sites' categories, and set each range to what is possible anywhere.",
    "If there is copy number, list this cancer's driver genes under cnv.genes.",
)


def draft_paths(folder: Path, *, overwrite: bool) -> tuple[Path, Path]:
    paths = (folder / "study.yaml", folder / "data.yaml")
    check_outputs(paths, overwrite=overwrite)
    return paths


def write_draft(path: Path, values: Mapping[str, Any], comments: Sequence[str]) -> None:
    # A line break from a user's heading would end the comment.
    printable = ("".join(c if c.isprintable() else " " for c in comment) for comment in comments)
    body = yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    write_text(path, "".join(f"# {comment}\n" for comment in printable) + body)


class _Dumper(yaml.SafeDumper):
    """Puts each key on a line of its own, and each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)
