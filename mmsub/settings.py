"""Strict settings, and reading them from YAML."""

import difflib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from mmsub._util.errors import MmsubError
from mmsub._util.files import read_limited

MAX_YAML_BYTES = 4 << 20
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 32


class Settings(BaseModel):
    """Base of everything that a user writes in a file: frozen, and unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = [field.alias or name for name, field in cls.model_fields.items()]
        unknown = [str(key) for key in values if key not in known]
        if unknown:
            raise ValueError(" ".join(unknown_name("key", key, known) for key in unknown))
        return values


def unknown_name(what: str, name: str, known: list[str]) -> str:
    """Say that `name` is unknown, and suggest the nearest known one or list them all."""
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(known)}."
    return f"Unknown {what} {name!r}. {remedy}"


def parse_settings[SettingsT: BaseModel](
    settings_type: type[SettingsT], values: Any, *, origin: object, context: Any = None
) -> SettingsT:
    """Check `values`, and report every problem at once under the name `origin`."""
    try:
        return settings_type.model_validate(values, context=context)
    except ValidationError as error:
        problems = (f"{origin}: {_describe(problem)}" for problem in error.errors())
        raise MmsubError("\n".join(problems)) from None


def _describe(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is required. Add it."
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file of keys and values, within the limits on size and nesting."""
    values = parse_yaml(read_limited(path, MAX_YAML_BYTES, what="a YAML file"), origin=path)
    if not isinstance(values, dict):
        raise MmsubError(f"{path} holds no 'key: value' lines. Check that it is the right file.")
    return values


def parse_yaml(content: bytes | str, *, origin: object) -> Any:
    try:
        _check_limits(content, origin)
        return yaml.load(content, Loader=_Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise MmsubError(f"{origin} is not valid YAML. Fix it and save as UTF-8: {error}") from None


class _Loader(yaml.CSafeLoader):
    """Refuses a repeated key, which YAML would otherwise settle by dropping the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"{key.value!r} is repeated on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_limits(content: bytes | str, origin: object) -> None:
    """Count the values that aliases would expand to, without expanding them."""
    anchored: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(content, Loader=yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values))
            # An alias to a collection that is still open would expand without end.
            anchored[event.anchor] = MAX_YAML_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = enclosing.pop()
            anchored[anchor] = values - start
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MAX_YAML_VALUES or len(enclosing) > MAX_YAML_DEPTH:
            raise MmsubError(
                f"{origin} expands past the limit of {MAX_YAML_VALUES:,} values or "
                f"{MAX_YAML_DEPTH} levels. Remove nested aliases."
            )


def with_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with each dotted key, such as `privacy.epsilon`, replaced."""
    for dotted_key, value in overrides.items():
        key, _, rest = dotted_key.partition(".")
        if rest:
            section = values.get(key) or {}
            if not isinstance(section, dict):
                raise MmsubError(f"Cannot set {rest!r} inside {key!r}. Set {key!r} as a whole.")
            value = with_overrides(section, {rest: value})
        values = {**values, key: value}
    return values


def _resolve(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path()) / path.expanduser()


def _path_or_frame(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | Path):
        return _resolve(Path(value), info)
    if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
        return value
    raise ValueError("Give the path of one table.")


def _as_text(value: Any) -> Any:
    """YAML reads an unquoted `1` as a number, and `Yes` as a boolean."""
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


DataPath = Annotated[Path, AfterValidator(_resolve)]
PathOrFrame = Annotated[Any, PlainValidator(_path_or_frame)]
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
