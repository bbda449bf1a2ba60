"""Finding modalities, models and fusions by the `kind` that a study file gives."""

import importlib
import pkgutil
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self

from mmsub.settings import Settings, unknown_name


class Plugin(Settings):
    """A section of a study file, together with the behaviour that it selects.

    The kind `x` is the `PLUGIN` of the module `<group>.x`, or else the class that the entry point
    `x` of that group names. Such a module must be quick to import: it imports torch late.
    """

    group: ClassVar[str]

    kind: str

    @classmethod
    def find(cls, kind: str) -> type[Self]:
        package = importlib.import_module(cls.group)
        built_in = [
            module.name
            for module in pkgutil.iter_modules(package.__path__)
            if not module.name.startswith("_")
        ]
        if kind in built_in:
            return importlib.import_module(f"{cls.group}.{kind}").PLUGIN
        installed = entry_points(group=cls.group)
        if kind in installed.names:
            return installed[kind].load()
        problem = unknown_name("kind", kind, sorted({*built_in, *installed.names}))
        raise ValueError(f"{problem} Or install the plug-in that provides it.")

    @classmethod
    def from_section(cls, section: Any, *, default_kind: str) -> Self:
        """Build the plug-in from its section, which may also be just the name of a kind."""
        if isinstance(section, cls):
            return section
        if isinstance(section, str):
            section = {"kind": section}
        if not isinstance(section, dict | None):
            raise ValueError("Give the name of a kind, or 'key: value' lines.")
        section = {"kind": default_kind, **(section or {})}
        return cls.find(str(section["kind"])).model_validate(section)
