"""Where a site keeps its slides, and what it made from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from mmsub._util.errors import MmsubError
from mmsub.settings import DataPath, Settings, Text, Texts, unknown_name
from mmsub.slides.finding import Listing, find_slides
from mmsub.slides.settings import COARSEST_SCALE, FINEST_SCALE, SlideSettings, require_slides_extra

if TYPE_CHECKING:
    from mmsub.slides.reader import Slide


Scale = Annotated[float, Field(ge=FINEST_SCALE, le=COARSEST_SCALE, strict=True)]


@dataclass(frozen=True)
class SlideFile:
    """A slide, with the µm/px that overrides its own and the one to use if it has none.

    `accepted` says that the data file overrules quality control for it.
    """

    path: Path
    microns_per_pixel: float | None = None
    fallback: float | None = None
    accepted: bool = False
    use_profile: bool = True

    def open(self) -> Slide:
        require_slides_extra()
        from mmsub.slides.reader import Slide

        return Slide(self.path, self.microns_per_pixel, self.fallback, self.use_profile)


class SlideSource(Settings):
    """Slides with their cache, or only the cache, or a folder of ready files."""

    ready_key: ClassVar[str]

    slides: DataPath | None = None
    cache: DataPath = Field(default=Path("slide_cache"), validate_default=True)
    microns_per_pixel: float | dict[Text, float] | None = None
    accept: Texts = ()
    weights: DataPath | None = None

    @field_validator("microns_per_pixel", mode="before")
    @classmethod
    def _is_a_scale(cls, given: Any) -> Any:
        try:
            scales = given.values() if isinstance(given, dict) else [given]
            TypeAdapter(list[Scale | None]).validate_python(list(scales))
        except ValidationError:
            raise ValueError(
                f"Give a number from {FINEST_SCALE} to {COARSEST_SCALE:g}, or one for each slide's "
                "name. A 40x scan has about 0.25 µm/px, and a 20x scan 0.5."
            ) from None
        return given

    @model_validator(mode="after")
    def _names_a_folder(self) -> Self:
        if not (self.slides or self.ready or "cache" in self.model_fields_set):
            raise ValueError(f"Name a folder as slides, as cache or as {self.ready_key}.")
        return self

    @property
    def ready(self) -> Path | None:
        return getattr(self, self.ready_key)

    def listing(self) -> Listing:
        return find_slides(self.slides, skip=self.cache) if self.slides else Listing({}, {})

    def slide_files(self, settings: SlideSettings, listing: Listing) -> dict[str, SlideFile]:
        """The slides, by their names. The data file may also give a name with its suffix."""
        paths, given = listing.slides, self.microns_per_pixel
        scales, fallback = (given, None) if isinstance(given, dict) else ({}, given)
        known = [*paths, *(path.name for path in paths.values())]
        for key, names in (("microns_per_pixel", scales), ("accept", self.accept)):
            for name in set(names).difference(known) if paths else ():
                raise MmsubError(f"{key}: {unknown_name('slide', name, known[:2000])}")
        return {
            name: SlideFile(
                path,
                scales.get(path.name, scales.get(name)),
                fallback,
                accepted=name in self.accept or path.name in self.accept,
                use_profile=settings.preparation > 1,
            )
            for name, path in paths.items()
        }
