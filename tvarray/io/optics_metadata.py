"""Conversion of microscope metadata to the arguments of `psf`."""

import re
from typing import Any

#: For files that give only the name of the immersion medium.
REFRACTIVE_INDICES = {
    "air": 1.0,
    "water": 1.333,
    "waterdipping": 1.333,
    "glycerol": 1.47,
    "oil": 1.515,
}
#: Defines the Airy unit of a channel without a wavelength, to within about 20%.
TYPICAL_EMISSION_UM = 0.55
#: Patterns in the lower-case words of an acquisition mode. The first match decides, because a
#: mode may also name its scanner or camera. `psf` models only the last five kinds.
MODE_PATTERN_BY_KIND = {
    "phase contrast": r"phase|\btl ph\b",
    "DIC": r"\bdic\b|di contrast",
    "dark-field": r"dark ?field|\btl df\b",
    "bright-field": r"bright ?field|transmit|hoffman|polarized|oblique illumination|\btl\b",
    "SHG": r"second harmonic|\bshg\b",
    "TIRF": r"tirf|total internal",
    "STED": r"\bsted\b",
    "SIM": r"structured|\b(sim|isim|sora|live sr|rcm|vcs|dsd)\b|apotome",
    "localisation": r"\b(palm|storm)\b",
    "near-field": r"near field",
    "spinning-disk": r"spin|nipkow|swept field confocal pinhole",
    "slit-scanning": r"\bslit\b|swept",
    "two-photon": r"(multi|two) ?photon",
    "light-sheet": r"spim|light ?sheet",
    "confocal": r"confocal",
    "widefield": r"wide ?field",
}


def build_optics(
    na: Any,
    refractive_index: Any,
    immersion: str | None = None,
    mode: str | None = None,
    wavelengths_nm: tuple[Any, Any] = (None, None),
    pinhole: Any = None,
) -> dict[str, Any]:
    """Return the known `psf` arguments of a channel. `wavelengths_nm` is (emission, excitation)."""
    index = _parse_positive(refractive_index) or REFRACTIVE_INDICES.get(str(immersion).lower())
    wavelength, excitation = (_parse_positive(length) / 1e3 for length in wavelengths_nm)
    arguments = {"na": _parse_positive(na), "index": index, "kind": identify_kind(mode or "")}
    arguments |= {"wavelength": wavelength, "excitation": excitation}
    arguments["pinhole"] = _parse_positive(pinhole)
    return {name: value for name, value in arguments.items() if value}


def identify_kind(mode: str) -> str | None:
    """Return the kind of microscope that a file's acquisition `mode` and contrast method name."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", mode).lower()
    matches = (kind for kind, pattern in MODE_PATTERN_BY_KIND.items() if re.search(pattern, words))
    return next(matches, None)


def convert_to_airy_units(
    diameter_um: Any, magnification: Any, optics: dict[str, Any]
) -> dict[str, float]:
    """Return the `pinhole` argument for a pinhole in the objective's image plane, if known."""
    diameter, magnification = _parse_positive(diameter_um), _parse_positive(magnification)
    if not (diameter and magnification and "na" in optics):
        return {}
    airy_unit = 1.22 * optics.get("wavelength", TYPICAL_EMISSION_UM) / optics["na"]
    return {"pinhole": diameter / magnification / airy_unit}


def _parse_positive(value: Any) -> float:
    """Return 0 for the values that instruments use for "unknown": zero, negative or non-numeric."""
    try:
        return max(0.0, float(value))
    except (TypeError, ValueError):
        return 0.0
