"""Open a row's picture as a viewer shows it: upright, and in RGB."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from grouptune.core.errors import InputError, first_line

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # what Pillow's decoders raise


def open_photo(cell: Any, folder: Path) -> Image.Image:
    """Return an upright RGB image from a path relative to `folder`, a PIL image, or an image cell of `datasets`."""
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and cell.startswith(("http://", "https://")):
        raise InputError(f"the image {cell!r:.80} is an address; download it, and give its path")
    if not isinstance(cell, str | Path | bytes | Image.Image):
        raise InputError(f"an image must be a path or a PIL image, not {cell!r:.60}")
    source = folder / Path(cell).expanduser() if isinstance(cell, str | Path) else cell
    name = f"the image {source}" if isinstance(source, Path) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _to_upright_rgb(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as photo:
            return _to_upright_rgb(photo)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or in a format that Pillow does not know") from None
    except (*UNREADABLE, ImageCms.PyCMSError) as error:
        raise InputError(f"{name} cannot be read: {first_line(error)}") from None


def as_png(photo: Image.Image) -> str:
    """Return a picture as a PNG file in base64, which loses nothing."""
    photo.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return base64.b64encode(file.getvalue()).decode()


def _to_upright_rgb(photo: Image.Image) -> Image.Image:
    photo = ImageOps.exif_transpose(photo)
    if photo.mode in ("I", "F"):
        raise ValueError("its values have 32 bits and no known range; save it with 8 or 16")
    if photo.mode.startswith("I;16"):  # converting would clip it at 255
        photo = photo.convert("I").point(lambda value: value / 257 + 0.5)
    profile = photo.info.get("icc_profile") or b""
    if photo.mode == "CMYK" and profile[16:20] == b"CMYK":  # the colour space in its header
        screen = ImageCms.createProfile("sRGB")
        photo = ImageCms.profileToProfile(photo, io.BytesIO(profile), screen, outputMode="RGB") or photo
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")
