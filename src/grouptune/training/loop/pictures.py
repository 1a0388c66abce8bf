"""Saves the pictures of a checkpoint's episodes that belong to no row, since nothing could load them again."""

from base64 import b64decode
from collections.abc import Mapping, Sequence

from grouptune.core.episodes import NO_ROW, Image
from grouptune.data.chat.codec import Codec
from grouptune.data.images.photos import as_png
from grouptune.engine.parallel.workers import Workers
from grouptune.methods.protocol import Batch


def gather_pictures(batches: Sequence[Batch], workers: Workers) -> list[str]:
    """Return the pictures that environments, tools and agents showed on any worker, as PNG files in base64."""
    own = dict.fromkeys(
        image
        for batch in batches
        for place, episode in enumerate(batch.episodes)
        for image in episode.images
        if image.row == NO_ROW and (not batch.sampled_by or batch.sampled_by[place] == workers.rank)
    )
    shares = workers.run_on_all(lambda: [as_png(image.load()) for image in own])
    return list(dict.fromkeys(picture for share in shares for picture in share))


def read_pictures(saved: Sequence[str], codec: Codec) -> dict[int, Image]:
    """Return the images of saved pictures, by the token that stands for each."""
    return {image.token: image for image in (codec.require_images().keep(b64decode(picture)) for picture in saved)}


def images_among(tokens: Sequence[int], of_row: Sequence[Image], saved: Mapping[int, Image]) -> tuple[Image, ...]:
    """Return the images that these tokens hold, in order. Each is the row's or a saved one."""
    own, placeholders = {image.token: image for image in of_row}, [token for token in tokens if token < 0]
    images, start = [], 0
    while start < len(placeholders):
        images.append(own.get(placeholders[start]) or saved[placeholders[start]])
        start += images[-1].length
    return tuple(images)
