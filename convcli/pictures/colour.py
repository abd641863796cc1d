"""Colour spaces: inks as RGB, and saying one format's colour space in another's terms."""

import struct

import numpy as np

from convcli.engine.arrays import Array
from convcli.files.tensor import Cicp, Picture

SRGB, UNSPECIFIED = Cicp(1, 13), Cicp(2, 2)

_D65 = (0.3127, 0.3290)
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
_SRGB_GAMMA, _SRGB_CHROMATICITIES = 45455, (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)


def is_profile(profile: object) -> bool:
    return isinstance(profile, bytes) and profile[36:40] == b"acsp" and profile[16:20] in (b"RGB ", b"GRAY")


def named_space(primaries: int, transfer: int) -> Cicp | None:
    """None for sRGB, which is also what is meant where nothing is specified."""
    cicp = Cicp(
        SRGB.primaries if primaries == UNSPECIFIED.primaries else primaries,
        SRGB.transfer if transfer == UNSPECIFIED.transfer else transfer,
    )
    return cicp if cicp != SRGB and max(cicp) < 256 else None


def cmyk_to_rgb(inks: Array, profile: bytes | None) -> Array:
    """(N, H, W, 4) inks as sRGB. Without a profile that can be used, each ink takes its share of the light."""
    import imagecodecs

    rows = np.ascontiguousarray(inks).reshape(-1, *inks.shape[2:])
    try:
        rgb = imagecodecs.cms_transform(
            rows, profile or b"", imagecodecs.cms_profile("srgb"), colorspace="cmyk", outcolorspace="rgb"
        )
    except imagecodecs.CmsError:
        top, rgb = np.iinfo(inks.dtype).max, np.empty_like(rows[..., :3])
        for start in range(0, len(rows), 64):
            light = top - rows[start : start + 64].astype(np.uint32)
            rgb[start : start + 64] = (light[..., :3] * light[..., 3:] + top // 2) // top
    return rgb.reshape(*inks.shape[:3], 3)


def restated(picture: Picture, name: str, holds_profile: bool, is_grey: bool) -> tuple[Picture, list[str]]:
    """The colour space as the format `name` can say it, and a note if it cannot."""
    if picture.profile and picture.profile[16:20] != (b"GRAY" if is_grey else b"RGB "):
        picture = picture._replace(profile=None)
    cicp = None if picture.cicp == SRGB else picture.cicp
    if picture.profile and not holds_profile:
        return picture, [f"{name} cannot hold the colour profile"]
    if name == "png" or picture.profile or (name == "avif" and cicp and cicp.full_range):
        return picture, []
    if cicp and holds_profile and (profile := _as_profile(cicp, is_grey)):
        return picture._replace(profile=profile), []
    if cicp is None and (picture.cicp == SRGB or _is_srgb(dict(picture.png_colour))):
        return picture, []
    space = _describe(cicp) if cicp else "PNG's gamma and primaries"
    note = f"{name} cannot name the colour space ({space}): the values are unconverted and unlabelled; .png keeps it"
    return picture._replace(cicp=UNSPECIFIED), [note]


def _as_profile(cicp: Cicp, is_grey: bool) -> bytes | None:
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
    def is_near(name: bytes, usual: tuple[int, ...]) -> bool:
        if len(chunks.get(name, b"")) != 4 * len(usual):
            return True
        return bool(np.allclose(struct.unpack(f">{len(usual)}I", chunks[name]), usual, atol=100))

    return b"sRGB" in chunks or (is_near(b"gAMA", (_SRGB_GAMMA,)) and is_near(b"cHRM", _SRGB_CHROMATICITIES))


def _describe(cicp: Cicp) -> str:
    primaries = _PRIMARIES[cicp.primaries][0] if cicp.primaries in _PRIMARIES else f"primaries {cicp.primaries}"
    transfer = "sRGB's curve" if cicp.transfer == SRGB.transfer else f"curve {cicp.transfer}"
    return f"{primaries}, {_HIGH_RANGE_CURVES.get(cicp.transfer, transfer)}" + ("" if cicp.full_range else ", narrow")
