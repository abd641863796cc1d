"""Colour spaces: converting CMYK to RGB, and expressing one format's colour space in another format's terms."""

import struct

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.tensor import Cicp, PictureInfo

SRGB = Cicp(1, 13)
UNSPECIFIED = Cicp(2, 2)

_D65 = (0.3127, 0.3290)
# For each of H.273's code points: its name, and the chromaticities of red, green and blue.
_PRIMARIES = {
    1: ("BT.709", (0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    5: ("BT.601", (0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    6: ("BT.601", (0.630, 0.340), (0.310, 0.595), (0.155, 0.070)),
    9: ("BT.2020", (0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    12: ("Display P3", (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_CURVES = {  # exponent, offset, and the slope and end of the straight part
    **dict.fromkeys((1, 6, 14, 15), (1 / 0.45, 0.099, 4.5, 0.081)),
    4: (2.2, 0, 1, 0),
    5: (2.8, 0, 1, 0),
    8: (1, 0, 1, 0),
    13: (2.4, 0.055, 12.92, 0.04045),
}
_HIGH_RANGE_CURVES = {16: "PQ", 18: "HLG"}
# What PNG's gAMA and cHRM chunks hold for sRGB.
_SRGB_GAMMA = 45455
_SRGB_CHROMATICITIES = (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)


def is_usable_profile(profile: object) -> bool:
    """Return whether `profile` is an ICC profile for RGB or grey pixels."""
    return isinstance(profile, bytes) and profile[36:40] == b"acsp" and profile[16:20] in (b"RGB ", b"GRAY")


def colour_space_of(primaries: int, transfer: int) -> Cicp | None:
    """Return the colour space with these code points, or None for sRGB. Whatever is unspecified counts as sRGB."""
    cicp = Cicp(
        SRGB.primaries if primaries == UNSPECIFIED.primaries else primaries,
        SRGB.transfer if transfer == UNSPECIFIED.transfer else transfer,
    )
    return cicp if cicp != SRGB and max(cicp) < 256 else None


def require_srgb_curve(picture: PictureInfo) -> None:
    """Refuse to take a picture's levels for sRGB if its file gives them another curve."""
    chunks = dict(picture.png_colour)
    chunks.pop(b"cHRM", None)  # Other primaries do not change the curve.
    if picture.cicp:
        has_srgb_curve = picture.cicp.transfer == SRGB.transfer and picture.cicp.full_range
    elif picture.profile:
        has_srgb_curve = _has_srgb_curve(picture.profile)
    else:
        has_srgb_curve = _is_srgb(chunks)
    if not has_srgb_curve:
        message = f"{setting('linear')} needs an sRGB picture, but the file says that it uses another tone curve"
        raise ConvError(message, f"Remove {setting('linear')}, or convert the picture to sRGB first.")


def _has_srgb_curve(profile: bytes) -> bool:
    """Whether an ICC profile gives greys about the brightness that sRGB does. A gamma of 2.2 is close enough."""
    import imagecodecs

    is_grey = profile[16:20] == b"GRAY"
    greys = np.array([[64, 128, 192]], np.uint8)
    pixels = greys if is_grey else np.dstack([greys] * 3)
    try:
        converted = imagecodecs.cms_transform(
            pixels,
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="gray" if is_grey else "rgb",
            outcolorspace="rgb",
        )
    except imagecodecs.CmsError:
        return True  # Viewers ignore a damaged profile too.
    return bool(np.allclose(converted[..., 1], greys, atol=4))


def cmyk_to_rgb(inks: Array, profile: bytes | None) -> Array:
    """Convert (N, H, W, 4) inks to sRGB. Without a usable profile, each ink absorbs its share of the light."""
    import imagecodecs

    rows = np.ascontiguousarray(inks).reshape(-1, *inks.shape[2:])
    try:
        rgb = imagecodecs.cms_transform(
            rows, profile or b"", imagecodecs.cms_profile("srgb"), colorspace="cmyk", outcolorspace="rgb"
        )
    except imagecodecs.CmsError:
        max_level = np.iinfo(inks.dtype).max
        rgb = np.empty_like(rows[..., :3])
        for start in range(0, len(rows), 64):
            light = max_level - rows[start : start + 64].astype(np.uint32)
            rgb[start : start + 64] = (light[..., :3] * light[..., 3:] + max_level // 2) // max_level
    return rgb.reshape(*inks.shape[:3], 3)


def express_colour_space(
    picture: PictureInfo, format_name: str, holds_profile: bool, is_grey: bool
) -> tuple[PictureInfo, list[str]]:
    """Return `picture` with its colour space in terms that the format has, and a note if it has none."""
    if picture.profile and picture.profile[16:20] != (b"GRAY" if is_grey else b"RGB "):
        picture = picture._replace(profile=None)
    cicp = None if picture.cicp == SRGB else picture.cicp
    if picture.profile and not holds_profile:
        return picture, [f"{format_name} cannot hold the colour profile"]
    if format_name == "png" or picture.profile or (format_name == "avif" and cicp and cicp.full_range):
        return picture, []
    profile = _as_icc_profile(cicp, is_grey) if cicp and holds_profile else None
    if profile:
        return picture._replace(profile=profile), []
    if cicp is None and (picture.cicp == SRGB or _is_srgb(dict(picture.png_colour))):
        return picture, []
    space = _describe_colour_space(cicp) if cicp else "PNG's gamma and primaries"
    problem = f"{format_name} cannot record the colour space ({space})"
    return picture._replace(cicp=UNSPECIFIED), [
        f"{problem}. The values were not converted, so the colours may look wrong. A .png file can record it."
    ]


def _as_icc_profile(cicp: Cicp, is_grey: bool) -> bytes | None:
    """Build an ICC profile for a colour space, or return None if that is not possible."""
    if cicp.primaries not in _PRIMARIES or cicp.transfer not in _CURVES or not cicp.full_range:
        return None
    import imagecodecs

    exponent, offset, slope, straight_until = _CURVES[cicp.transfer]
    levels = np.linspace(0, 1, 1024)
    light = np.where(levels < straight_until, levels / slope, ((levels + offset) / (1 + offset)) ** exponent)
    return imagecodecs.cms_profile(
        "gray" if is_grey else "rgb",
        whitepoint=(*_D65, 1),
        primaries=[value for corner in _PRIMARIES[cicp.primaries][1:] for value in (*corner, 1)],
        transferfunction=np.rint(light * 65535).astype(np.uint16),
    )


def _is_srgb(chunks: dict[bytes, bytes]) -> bool:
    """Return whether PNG's colour chunks describe sRGB. A chunk that is missing or damaged is ignored."""

    def is_near(name: bytes, srgb_values: tuple[int, ...]) -> bool:
        if len(chunks.get(name, b"")) != 4 * len(srgb_values):
            return True
        return bool(np.allclose(struct.unpack(f">{len(srgb_values)}I", chunks[name]), srgb_values, atol=100))

    return b"sRGB" in chunks or (is_near(b"gAMA", (_SRGB_GAMMA,)) and is_near(b"cHRM", _SRGB_CHROMATICITIES))


def _describe_colour_space(cicp: Cicp) -> str:
    primaries = _PRIMARIES[cicp.primaries][0] if cicp.primaries in _PRIMARIES else f"primaries {cicp.primaries}"
    if cicp.transfer == SRGB.transfer:
        curve = "sRGB's curve"
    else:
        curve = _HIGH_RANGE_CURVES.get(cicp.transfer, f"curve {cicp.transfer}")
    return f"{primaries}, {curve}" if cicp.full_range else f"{primaries}, {curve}, narrow range"
