"""Reads the images of a request. They must be in its body: the server opens no address and no file for a client."""

import base64
import io
from dataclasses import replace
from pathlib import Path

import PIL.Image

from grouptune.core.episodes import NO_ROW, Image
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.data.images.photos import UNREADABLE
from grouptune.server import limits
from grouptune.server.errors import ApiError, unsupported

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # OpenAI's. For some others Pillow would start a program


class ImageReader:
    """Decodes the data: URLs of one request, and keeps count of its images and their pixels."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._images, self._pixels = codec, 0, 0

    def read(self, url: str, param: str) -> Image:
        """Describe the image in a data: URL. `param` is its place in the request, for errors."""
        try:
            reader = self._codec.require_images()
        except InputError:
            raise unsupported(param, "This model takes no images.") from None
        header, _, encoded = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise unsupported(param, "This server fetches nothing. Send the image as data:image/png;base64,...")
        try:
            content = base64.b64decode(encoded)
            with PIL.Image.open(io.BytesIO(content), formats=FORMATS) as photo:  # this reads only the header
                self._images, self._pixels = self._images + 1, self._pixels + photo.width * photo.height
        except PIL.Image.DecompressionBombError:
            self._pixels += limits.PIXELS + 1
        except UNREADABLE:
            raise ApiError(f"'{param}' is not an image in {', '.join(FORMATS)}.", param, "invalid_image") from None
        if self._images > limits.IMAGES or self._pixels > limits.PIXELS:
            message = f"A request may hold {limits.IMAGES} images, with {limits.PIXELS:,} pixels in all."
            raise ApiError(message, param, "image_too_large")
        try:
            image = reader.read(content, Path(), NO_ROW)
        except InputError as error:
            raise ApiError(f"Invalid '{param}': {error}.", param, "invalid_image") from None
        return replace(image, can_recur=False)  # so nothing of a client's picture is cached on disk
