"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmsub._util import device_names
from mmsub._util.errors import MmsubError

if TYPE_CHECKING:
    from mmsub.study import StudyLike

StudyArgument = Annotated[
    Path,
    typer.Argument(metavar="STUDY", help="A study file, or a shipped one by name: tcga_brca."),
]
StudyOrModelArgument = Annotated[
    Path,
    typer.Argument(metavar="STUDY", help="A study file, a shipped study's name or a model folder."),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")]
DataOption = Annotated[Path, typer.Option("--data", help="A data file: where your files are.")]
OutFolderOption = Annotated[Path, typer.Option("--out", help="The folder to write to.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
PriorOption = Annotated[
    Path | None,
    typer.Option("--prior", metavar="MODEL", help="A model trained on public data, to start from."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a study key. Can be repeated."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")]
PageOption = Annotated[
    int | None,
    typer.Option(
        "--page", metavar="PORT", min=1, max=65535, help="Serve a page and metrics on loopback."
    ),
]


def _use_device(name: str | None) -> None:
    if name is not None:
        os.environ[device_names.VARIABLE] = device_names.device_name(name)


DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        callback=_use_device,
        help="Where networks run here: auto, cpu, cuda or cuda:N. Overrules the data file.",
    ),
]


def study_in(path: Path) -> StudyLike:
    """Whoever is given only a model still has to check files and prepare slides for it."""
    from mmsub.trained.model_folder import is_model_folder, load_model

    return load_model(path).study if is_model_folder(path) else path


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Turn each `--set key=value` into a dotted key and its YAML value."""
    from mmsub.settings import parse_yaml

    overrides = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise MmsubError(f"--set {assignment} has no value. Write it as key=value.")
        overrides[key.strip()] = parse_yaml(value, origin=f"--set {key}")
    return overrides
