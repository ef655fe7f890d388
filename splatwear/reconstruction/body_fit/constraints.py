"""What the user knows about a person's body, which binds the body fit."""

from dataclasses import dataclass

from splatwear.utils.errors import SplatwearError, check_choice

SEXES = ("female", "male")
# The range of each measurement among adults. A value in meters is below it, and so is a typical one in inches.
_MEASUREMENT_RANGES_CENTIMETERS = {"chest": (60, 180), "waist": (50, 190), "hips": (65, 190), "inseam": (50, 110)}


@dataclass(frozen=True)
class BodyConstraints:
    """The sex and the tape measurements of a person. Each is estimated from the scan if it is None.

    Args:
        sex: `female` or `male`.
        chest: The girth at the fullest part of the chest, in centimeters.
        waist: The girth at the natural waist, above the navel, in centimeters.
        hips: The girth at the fullest part of the buttocks, in centimeters.
        inseam: The height of the crotch above the floor without shoes, in centimeters.
    """

    sex: str | None = None
    chest: float | None = None
    waist: float | None = None
    hips: float | None = None
    inseam: float | None = None

    def __post_init__(self) -> None:
        if self.sex is not None:
            check_choice("sex", self.sex, SEXES)
        for name, (low, high) in _MEASUREMENT_RANGES_CENTIMETERS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise SplatwearError(f"{name} must be in [{low}, {high}] centimeters, got {value}.")

    def get_measurements(self) -> dict[str, float]:
        """Return the given measurements by name, in meters."""
        values = {name: getattr(self, name) for name in _MEASUREMENT_RANGES_CENTIMETERS}
        return {name: value / 100 for name, value in values.items() if value is not None}
