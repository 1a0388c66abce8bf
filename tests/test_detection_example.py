"""The code of the detection example: its collages, its position code and its independent score."""

import json
import math
import random

import collages
import detection_scores
import numpy as np
import pytest
import tiny_vision
import torch
from PIL import Image, ImageDraw
from position_code import AMPLITUDE, NORM_GAIN, add_position_code

PHOTOGRAPHS, HELD_OUT = 12, 4
SIZE = (384, 288)


def color_of(number):
    return (20 * number + 10, 250 - 20 * number, 90)


@pytest.fixture
def photographs(tmp_path, monkeypatch):
    """Grey pictures, each with one off-centre box of a colour that its label tells."""
    rng, lines = random.Random(0), []
    for number in range(PHOTOGRAPHS):
        x, y = rng.randrange(60), rng.randrange(150, 190)
        box, photo = [x, y, x + 130, y + 80], Image.new("RGB", SIZE, "grey")
        ImageDraw.Draw(photo).rectangle(box, color_of(number))
        photo.save(tmp_path / f"{number}.png")
        source = ("cards", "bccd", "coco")[number % 3]
        row = {"image": f"{number}.png", "label": str(number), "bbox": box, "source": source}
        lines.append(json.dumps(row | {"width": SIZE[0], "height": SIZE[1]}))
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(collages, "DATA", tmp_path)
    monkeypatch.setattr(collages, "HELD_OUT", HELD_OUT)
    collages._photographs.cache_clear()
    yield
    collages._photographs.cache_clear()


@pytest.mark.parametrize(("make", "count"), [(collages.with_shapes, 8), (collages.lifelike, 3)])
def test_a_collages_boxes_hold_their_objects_and_none_is_held_out(photographs, make, count):
    held_out = {row["label"] for row in collages.held_out()}
    assert len(held_out) == HELD_OUT
    for seed in range(12):
        rows = make(seed)
        labels = {row["label"] for row in rows}
        assert len(labels) == len(rows) == count
        assert not labels & held_out
        for row in (row for row in rows if row["label"].isdigit()):
            is_object = (np.asarray(row["image"]) == color_of(int(row["label"]))).all(-1)
            x1, y1, x2, y2 = map(int, row["bbox"])
            assert is_object[y1:y2, x1:x2].sum() > 0.5 * is_object.sum() > 0


def test_the_position_code_passes_the_encoder_whatever_the_picture():
    model = tiny_vision.make_model("idefics3").cpu()
    encoder, channels = model.model.vision_model, list(range(1, 16, 2))
    add_position_code(model, channels)
    before_norm = []
    encoder.post_layernorm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    size, side = encoder.config.image_size, encoder.embeddings.num_patches_per_side
    with torch.no_grad():
        output = encoder(torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))).last_hidden_state

    wave = torch.tensor([math.cos(1.5 * math.pi * (place + 0.5) / side) for place in range(side)])
    wave = AMPLITUDE * (wave - wave.mean())
    code = before_norm[0][..., channels].view(2, side, side, 8)
    torch.testing.assert_close(code[..., 0], wave.expand(2, side, side))
    torch.testing.assert_close(code[..., 4], wave[:, None].expand(2, side, side))
    # The picture adds nothing to the mean that the norm subtracts.
    code = code.flatten(1, 2)
    centred = code - code.sum(-1, keepdim=True) / encoder.config.hidden_size
    expected = NORM_GAIN * centred / before_norm[0].std(-1, correction=0, keepdim=True)
    torch.testing.assert_close(output[..., channels], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(" [2, 2, 6, 6]", 1.0), ("[4, 2, 8, 6]", 1 / 3), ("[6, 6, 2, 2]", 0.0), ("[2, 2, 6]", 0.0), ("", 0.0)],
)
def test_the_score_is_the_iou_in_the_photographs_own_pixels(answer, expected):
    row = {"bbox": [100, 50, 300, 150], "width": 400, "height": 200}
    assert detection_scores.iou(answer, row) == pytest.approx(expected)
