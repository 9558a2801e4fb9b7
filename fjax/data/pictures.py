"""From a picture file to a digit in MNIST's form: decoding before `ink.py` finds the strokes, and fitting after."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from scipy import ndimage

from fjax.data.errors import DataError
from fjax.data.ink import LUMINANCE, bounds, find_ink, resized

_SIDE, _BOX, _CENTRE = 28, 20, 14  # MNIST's frame, the box that each digit fits, and the pixel of its centre of mass.
# Strokes thinner than the first, in pixels of that frame, are widened to the second. 98% of MNIST's are not thinner.
_THINNEST, _USUAL_WIDTH = 1.5, 2.3
_DETAIL = 6  # Strokes are widened at this many times the final size.


def _open(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:  # It warns of damaged metadata.
            image.load()
            with suppress(Exception):  # Viewers ignore an orientation that they cannot read.
                return ImageOps.exif_transpose(image)
            return image.copy()
    except FileNotFoundError:
        raise DataError(f"{path} is missing.") from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is not a picture that Pillow can open.", "Save it as PNG or JPEG.") from None
    except Image.DecompressionBombError:
        raise DataError(f"{path} has too many pixels to open safely.", "Save a smaller copy.") from None
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        if reason := getattr(error, "strerror", None):
            raise DataError(f"{path} cannot be read: {reason}.") from None
        raise DataError(f"{path} is a truncated or damaged picture: {str(error).rstrip('.')}.") from None


def _stretched(image: Image.Image) -> np.ndarray:
    """Wide pixels have no agreed range, and Pillow's own conversion clips them at 255."""
    values = np.array(image, np.float64)
    shown = np.isfinite(values)
    if not shown.any():
        return np.zeros(values.shape, np.uint8)
    values[~shown] = np.median(values[shown])
    return np.asarray(np.rint((values - values.min()) / (np.ptp(values) or 1) * 255), np.uint8)


def _backdrop(image: Image.Image) -> tuple[int, ...]:
    """The colour to show behind transparent pixels: that of the paper if there is any, or else one unlike the ink."""
    pixels = np.asarray(image)
    solid = pixels[..., 3] > pixels[..., 3].max() // 2
    if not solid.any():
        return (255, 255, 255)
    colours = pixels[solid][:: max(int(solid.sum()) // 1_000_000, 1), :3]
    usual = np.median(colours, axis=0)
    is_sheet = solid[bounds(solid)].mean() > 0.75 and (np.abs(colours - usual).max() > 64 or solid.mean() > 0.9)
    if is_sheet:
        return tuple(map(int, usual))
    return (0, 0, 0) if colours.mean(axis=0) @ LUMINANCE > 160 else (255, 255, 255)


def _colours(image: Image.Image) -> np.ndarray:
    """Bytes of shape (height, width, 3)."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_stretched(image))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, (*_backdrop(image), 255)), image)
    return np.asarray(image.convert("RGB"))


def _is_in_form(digit: np.ndarray) -> bool:
    if digit.shape != (_SIDE, _SIDE) or digit.max() < 250:
        return False
    fits = _BOX - 2 <= max(digit[bounds(digit > 0)].shape) <= _BOX
    return fits and bool(np.abs(np.subtract(ndimage.center_of_mass(digit), _CENTRE)).max() <= 1)


def _scaled(ink: np.ndarray, side: int, resample: Image.Resampling) -> np.ndarray:
    height, width = (max(round(length * side / max(ink.shape)), 1) for length in ink.shape)
    return resized(ink, (height, width), resample)


def _fitted(ink: np.ndarray) -> np.ndarray:
    """Strokes of a pen's usual width, in the box, and centred."""
    ink = ink[bounds(ink > 0.15)]
    # A stroke's area is its width times its length, and its two edges are twice its length.
    padded = np.pad(ink, 1)
    edges = np.hypot(np.diff(padded, axis=0)[:, 1:], np.diff(padded, axis=1)[1:]).sum()
    width = 2 * ink.sum() / edges * _BOX / max(ink.shape)
    if width < _THINNEST:
        radius = round((_USUAL_WIDTH - width) * _DETAIL / 2)
        ink = np.pad(_scaled(ink, _BOX * _DETAIL - 2 * radius, Image.Resampling.BILINEAR), radius)
        disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius + 0.3
        ink = ndimage.grey_dilation(ink, footprint=disc)
        ink = np.minimum(ink / np.median(ink[ink > 0.25 * ink.max()]), 1)
    ink = np.clip(_scaled(ink, _BOX, Image.Resampling.BICUBIC), 0, 1)
    centre = ndimage.center_of_mass(ink)
    top, left = (int(np.clip(round(_CENTRE - at), 0, _SIDE - length)) for at, length in zip(centre, ink.shape))
    digit = np.zeros((_SIDE, _SIDE), np.uint8)
    digit[top : top + ink.shape[0], left : left + ink.shape[1]] = np.rint(ink * (255 / ink.max()))
    return digit


def read_digit(path: Path) -> np.ndarray:
    colours = _colours(_open(path))
    grey = colours[..., 0]
    if grey.shape == (_SIDE, _SIDE) and (colours == grey[..., None]).all():
        for digit in (grey.copy(), 255 - grey):
            if _is_in_form(digit):  # Resampling could only blur it.
                return digit
    ink = find_ink(colours)
    if ink is None:
        raise DataError(f"{path} is blank: no strokes stand out from its background.")
    return _fitted(ink)
