"""`mmsub convert`."""

from pathlib import Path
from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    weights: Annotated[Path, typer.Argument(help="A pytorch_model.bin or .pth that you trust.")],
    out: Annotated[Path | None, typer.Option(help="By default, beside it.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
) -> None:
    """Turn pickled pretrained weights into safetensors."""
    from mmsub.slides.weights import convert_weights

    typer.echo(f"Wrote {convert_weights(weights, out, overwrite=overwrite)}")
