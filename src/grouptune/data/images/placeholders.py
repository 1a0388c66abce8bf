"""Turn a row's images into the placeholder tokens that stand for them in a prompt."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import PIL.Image
from transformers import ProcessorMixin

from grouptune.core.boxes import Size
from grouptune.core.episodes import NO_ROW, Image
from grouptune.core.errors import InputError, first_line
from grouptune.data.images.augmentation import Augmentation
from grouptune.data.images.photos import open_photo

WRITE_RESIZED_PIXELS = ("qwen2_5_vl",)  # the other families write coordinates on a grid
DEFAULT_GRID = 1000
REMEMBERED_SIZES = 4096
LARGE_IMAGE = (1024, 1024)


class ImageCodec:
    """Finds how many tokens a model's processor gives each image, and puts them into a prompt's text and ids."""

    def __init__(self, processor: ProcessorMixin, placeholder: int, family: str, grid: int | None) -> None:
        self.processor = processor
        self.mark: str = processor.image_token  # what the chat template writes for an image
        self._placeholder = placeholder
        self._grid = grid or (None if family in WRITE_RESIZED_PIXELS else DEFAULT_GRID)
        self._shape = lru_cache(REMEMBERED_SIZES)(self._find_shape)
        self._kept = WeakValueDictionary[str, Image]()

    def read(self, cell: Any, folder: Path, row: int) -> Image:
        """Describe the picture in a cell. It is decoded whole, which finds any damage, but its pixels are not kept."""
        return self._describe(partial(open_photo, cell, folder), row)

    def keep(self, picture: PIL.Image.Image | bytes) -> Image:
        """Describe a picture that belongs to no row, and keep a copy of it. Equal pictures share one copy."""
        if not isinstance(picture, PIL.Image.Image | bytes):  # a path might be a model's or a client's choice
            raise InputError(f"an image must be a PIL image or the bytes of an image file, not {picture!r:.60}")
        image = self._describe(open_photo(picture, Path()).copy, NO_ROW)
        return self._kept.setdefault(image.digest, image)

    def augmented(self, image: Image, change: Augmentation) -> Image:
        """Describe a picture after augmentation. Its new pixels are hashed, so no cache mistakes it for the
        original."""
        changed = self._describe(partial(change.picture, image.load), image.row)
        return replace(changed, can_recur=image.can_recur and change.can_recur)

    def _describe(self, load: Callable[[], PIL.Image.Image], row: int) -> Image:
        photo = load()
        content = hashlib.sha256(repr(photo.size).encode())
        content.update(photo.tobytes())
        text, length, patches = self._shape(photo.size)
        if self._grid:
            frame = (self._grid, self._grid)
        else:
            assert patches is not None
            side = self.processor.image_processor.patch_size
            frame = (patches[2] * side, patches[1] * side)
        return Image(content.hexdigest(), photo.size, frame, text, length, patches, row, load)

    def sample_text(self) -> str:
        """Return the placeholder text of a large image, which shows the tokens that the processor puts around tiles."""
        return self._shape(LARGE_IMAGE)[0]

    def expand(self, rendered: str, images: Sequence[Image]) -> str:
        """Replace each image's single mark in a rendered chat with all of its placeholders."""
        *before, rest = rendered.split(self.mark)
        if len(before) != len(images):
            raise InputError(f"there are {len(images)} images, and the chat template makes room for {len(before)}")
        return "".join(text + image.text for text, image in zip(before, images, strict=True)) + rest

    def tag(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[int, ...]:
        """Replace the placeholder ids in `ids` with the token that identifies each image."""
        own = [image.token for image in images for _ in range(image.length)]
        if ids.count(self._placeholder) != len(own):
            placeholder = self.processor.tokenizer.decode([self._placeholder])
            raise InputError(f"the text holds {placeholder!r}, which stands for an image, and has no image for it")
        tokens = iter(own)
        return tuple(next(tokens) if token == self._placeholder else token for token in ids)

    def _find_shape(self, size: Size) -> tuple[str, int, tuple[int, ...] | None]:
        """Return the placeholder text, token count and patch grid of an image of this size.

        They depend on the size alone, so the real pixels are processed only when the vision tower runs.
        """
        try:
            inputs = self.processor(text=[self.mark], images=[[PIL.Image.new("RGB", size)]], add_special_tokens=False)
        except ValueError as error:
            message = f"the model's processor refuses an image of {size[0]} x {size[1]}: {first_line(error)}"
            raise InputError(message) from None
        tokenizer = self.processor.tokenizer
        ids = [int(token) for token in inputs["input_ids"][0] if token != tokenizer.bos_token_id]
        patches = tuple(map(int, inputs["image_grid_thw"][0])) if "image_grid_thw" in inputs else None
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids.count(self._placeholder), patches
