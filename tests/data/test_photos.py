"""Images and gold boxes as users have them."""

import io
import json
import weakref

import datasets
import numpy as np
import PIL.Image
import pytest
import tiny
import tiny_vision
from PIL import ImageCms
from tiny_rewards import built
from transformers import Qwen2VLImageProcessorPil

import grouptune
from grouptune.core.episodes import Answer, Episode
from grouptune.data.chat.codec import Codec
from grouptune.data.images.photos import open_photo
from grouptune.models.loading.pretrained import describe_model
from grouptune.recipe.loading import load_recipe
from grouptune.rewards.protocol import Context
from grouptune.training.checking.dry_run import check_recipe
from grouptune.training.checking.written_answers import score_answers
from grouptune.training.job import Job, model_info

CLEAN = tiny_vision.photo(0, (120, 72))
GREY = CLEAN.convert("L")
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}
TURNS |= {8: "ROTATE_270"}


def saved(photo, kind, **options):
    photo.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, kind, **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(CLEAN.transpose(PIL.Image.Transpose[TURNS[orientation]]), kind, exif=exif, **options)


def cut_out():
    """Black where it is transparent, as editors save it."""
    photo, white = CLEAN.convert("RGBA"), CLEAN.copy()
    photo.paste((0, 0, 0, 0), (0, 0, 30, 72))
    white.paste("white", (0, 0, 30, 72))
    return saved(photo, "PNG"), white


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
VARIANTS = {
    **{f"EXIF {number}": (turned(number, "PNG"), CLEAN, 0) for number in TURNS},
    "EXIF JPEG": (turned(6, "JPEG", quality=98), CLEAN, 2),
    "EXIF TIFF": (turned(6, "TIFF"), CLEAN, 0),
    "EXIF WebP": (turned(8, "WEBP", lossless=True), CLEAN, 0),
    "grey": (saved(GREY, "PNG"), GREY, 0),
    "16 bits": (saved(PIL.Image.fromarray(np.array(GREY, dtype=np.uint16) * 257), "PNG"), GREY, 0),
    "CMYK": (saved(CLEAN.convert("CMYK"), "JPEG", quality=98), CLEAN, 2),
    "CMYK with the profile of its RGB original": (saved(CLEAN.convert("CMYK"), "TIFF", icc_profile=SRGB), CLEAN, 0),
    "opaque alpha": (saved(CLEAN.convert("RGBA"), "PNG"), CLEAN, 0),
    "cut out": (*cut_out(), 0),
    "palette": (saved(CLEAN.quantize(), "GIF"), CLEAN.quantize(), 0),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_photograph_reads_as_it_is_shown(name, tmp_path):
    content, expected, loss = VARIANTS[name]
    (tmp_path / "photo").write_bytes(content)
    for cell in ("photo", {"bytes": content, "path": None}, PIL.Image.open(io.BytesIO(content))):
        found = open_photo(cell, tmp_path)
        assert (found.mode, found.size) == ("RGB", CLEAN.size)
        assert np.abs(np.array(found, dtype=int) - np.array(expected.convert("RGB"))).mean() <= loss


def job(project, rows, *overrides):
    (project.parent / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = load_recipe(project, overrides)
    return Job(recipe, model_info(recipe))


GOOD = {"image": "photos/0.png", "bbox": [4, 6, 20, 18]}


@pytest.mark.parametrize("method", ["grpo", "sft"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "photos/none.png"}, "none.png does not exist"),
        ({"image": "cut.jpg"}, "cut.jpg cannot be read: image file is truncated"),
        ({"image": "train.jsonl"}, "is damaged"),
        ({"image": "photos"}, "cannot be read"),
        ({"image": "https://example.com/a.png"}, "is an address"),
        ({"image": 7}, "must be a path"),
        ({"image": None}, "exactly one image"),
        ({"bbox": [4, 6, 20, 30]}, "outside its image, which is 40 x 24"),
        ({"bbox": [-5, 6, 20, 18]}, "outside its image"),
        ({"bbox": [20, 6, 16, 12]}, "has no area; check images.box_format"),
        ({"bbox": [0.1, 0.2, 0.5, 0.9]}, "fractions"),
        ({"bbox": [4, 6, 20]}, "four numbers"),
        ({"bbox": "4 6 20 18"}, "must be written as"),
    ],
)
def test_a_bad_image_or_box_is_reported_with_its_row(photo_project, method, change, message):
    (photo_project.parent / "cut.jpg").write_bytes(saved(CLEAN, "JPEG")[:-400])
    with pytest.raises(grouptune.InputError, match=f"train.jsonl, line 2: .*{message}"):
        job(photo_project.with_stem(method), [GOOD, GOOD | change])


@pytest.mark.parametrize(
    ("method", "overrides"),
    [("grpo", []), ("grpo", ["data.cut_prompts=true"]), ("sft", []), ("sft", ["data.train_on=all"])],
)
def test_an_image_that_does_not_fit_is_refused_and_never_cut(photo_project, method, overrides):
    with pytest.raises(grouptune.InputError, match=r"line 1: the (prompt|row) has \d+ tokens"):
        job(photo_project.with_stem(method), [GOOD], "data.max_length=30", *overrides)


def target(job):
    [episode] = job.tasks[""].train.episodes(0)
    return job.codec.decode(episode.loss_tokens).strip()


@pytest.mark.parametrize(
    ("cell", "overrides", "expected"),
    [
        ([4, 6, 20, 18], [], "[100, 250, 500, 750]"),
        ([4, 6, 16, 12], ["images.box_format=xywh"], "[100, 250, 500, 750]"),
        ("(4, 6, 20, 18.0)", ["images.grid=100"], "[10, 25, 50, 75]"),
        ([[4, 6, 20, 18], [0, 0, 40.5, 24]], [], "[[100, 250, 500, 750], [0, 0, 1000, 1000]]"),
        ({"bbox": [[4, 6, 20, 18]], "category": [3]}, [], "[[100, 250, 500, 750]]"),
        ([], [], "[]"),
    ],
)
def test_sft_targets_are_in_the_models_coordinates(photo_project, cell, overrides, expected):
    assert target(job(photo_project.with_stem("sft"), [GOOD | {"bbox": cell}], *overrides)) == expected


@pytest.mark.slow
def test_40_megapixels_give_the_small_pictures_result(photo_project):
    CLEAN.save(photo_project.parent / "small.png")
    CLEAN.resize((8160, 4896)).save(photo_project.parent / "large.jpg", quality=95)
    losses = []
    for name, scale in (("small.png", 3), ("large.jpg", 204)):
        row = {"image": name, "bbox": [value * scale for value in GOOD["bbox"]]}
        assert target(job(photo_project.with_stem("sft"), [row])) == "[100, 250, 500, 750]"
        losses.append(grouptune.evaluate(photo_project.with_stem("sft"), "data.eval=train.jsonl")["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


def test_every_way_to_give_an_image_gives_the_same_episode(photo_project):
    recipe, folder = load_recipe(photo_project.with_stem("sft")).model_dump(exclude_unset=True), photo_project.parent
    photo, path = tiny_vision.photo(0), str(folder / "photos" / "0.png")
    answer = {"role": "assistant", "content": [{"type": "text", "text": "A <image>."}]}

    def chat(**image):
        return [{"role": "user", "content": [{"type": "image", **image}, {"type": "text", "text": "?"}]}, answer]

    pair = {"prompt": "<image>?", "completion": "A <image>."}
    column = datasets.Dataset.from_list([{"messages": chat(), "image": path}]).cast_column("image", datasets.Image())
    datasets.Dataset.from_list([{**pair, "images": [photo]}]).to_parquet(folder / "rows.parquet")
    (folder / "photos" / "rows.csv").write_text("image,prompt,completion\n0.png,<image>?,A <image>.\n")
    sources = [[{**pair, "image": photo}], column, str(folder / "rows.parquet"), str(folder / "photos" / "rows.csv")]
    sources += [[{"messages": chat(image=photo)}], [{"messages": chat(path=path)}]]
    episodes = set()
    for source in sources:
        settings = load_recipe(recipe | {"data": {"train": source, "train_on": "assistant"}, "images": {}})
        made = Job(settings, model_info(settings))
        episodes |= set(made.tasks[""].train.episodes(0))
    [episode] = episodes
    assert made.codec.decode(episode.loss_tokens) == "A <image>.\n"
    assert sum(token < 0 for token in episode.tokens) == episode.images[0].length


def test_a_model_for_text_refuses_images_unless_they_are_left_out(photo_project, model_folder):
    recipe, rows = photo_project.with_stem("sft"), [GOOD]
    with pytest.raises(grouptune.InputError, match="line 1: there is an image, but the model takes no images"):
        job(recipe, rows, f"model.name={model_folder}")
    assert not job(recipe, rows, f"model.name={model_folder}", 'images={column=""}').has_images


def test_misspelt_and_missing_settings_are_named(photo_project):
    with pytest.raises(grouptune.InputError, match="do_image_splitting"):
        job(photo_project, [GOOD], "images.processor.do_image_spliting=false")
    with pytest.raises(grouptune.InputError, match="boxes needs box_format"):
        job(photo_project, [GOOD], 'images={boxes="bbox"}')
    with pytest.raises(grouptune.InputError, match="line 1: there are 2 gold boxes"):
        job(photo_project, [GOOD | {"bbox": [GOOD["bbox"]] * 2}])


def scores(reward, prompt, *texts):
    return reward([Answer(prompt, Episode((1, 2), (1,)), text) for text in texts], Context())


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen2_5_vl", '```json\n[{"bbox_2d": [210, 112, 420, 224], "label": "cat 1"}]\n```'),
        ("qwen2_vl", "<|box_start|>(250,250),(500,500)<|box_end|>"),
        ("qwen3_vl", "<think>[1, 2, 3, 4]?</think><answer>[250, 250, 500, 500]</answer>"),
    ],
)
def test_each_family_writes_its_own_coordinates(family, written):
    model, processor = tiny_vision.make_model(family), tiny_vision.make_processor(family)
    processor.image_processor = Qwen2VLImageProcessorPil(max_pixels=512 * 28 * 28)
    row = {"image": PIL.Image.new("RGB", (1920, 1080)), "bbox": [480, 270, 960, 540], "prompt": "Where?"}
    recipe = {"output_dir": "unused", "model": {"name": "tiny"}, "data": {"train": [row]}, "rewards": [{"use": "iou"}]}
    recipe["images"] = {"boxes": "bbox", "box_format": "xyxy"}
    info = describe_model(model.config, model.generation_config, processor.tokenizer, processor)
    prompt = Job(load_recipe(recipe), info).tasks[""].train.prompt(0)
    assert prompt.images[0].patches == (1, 448 // 14, 840 // 14)
    assert scores(built("iou"), prompt, written) == [pytest.approx(1)]


def prompt_with(project, boxes):
    """Its image has 40 x 24 pixels, and the model writes 50 x 50."""
    detection = 'rewards=[{use="detection"}]'
    return job(project, [GOOD | {"bbox": boxes}], "images.grid=50", detection).tasks[""].train.prompt(0)


def test_iou(photo_project):
    texts = ["[0, 0, 25, 25]", "[0,0,50,25]", "[25, 25, 0, 0]", "[0, 0, 25, 25] [0, 0, 25, 25]", "none", "[0, 0, 25"]
    assert scores(built("iou"), prompt_with(photo_project, [0, 0, 20, 12]), *texts) == [1, 0.5, 0, 0, 0, 0]
    assert scores(built("iou"), prompt_with(photo_project, None), texts[0]) == [None]


def test_detection_matches_one_to_one_and_spraying_does_not_pay(photo_project):
    reward, prompt = built("detection"), prompt_with(photo_project, [[0, 0, 16, 24], [4, 0, 24, 24]])
    # The first box fits both and the first gold box best. Taking that pair would leave the second box unmatched.
    assert scores(reward, prompt, "[2, 0, 23, 50] [0, 0, 12, 50]", "[0, 0, 12, 50] " * 2) == [1, 0.5]
    one, none, wrong = scores(reward, prompt, "[0, 0, 20, 50]", "[]", "[45, 0, 50, 5] [40, 0, 45, 5]")
    assert (one, none, wrong) == (pytest.approx(2 / 3 - 0.25), -0.5, 0)
    everywhere = str([[x, 0, x + width, 50] for x in range(0, 30, 5) for width in (10, 20, 25)])
    assert scores(reward, prompt, everywhere) == [pytest.approx(4 / 20 - 0.5 * 16 / 18)]
    assert scores(reward, prompt_with(photo_project, []), "[]", "[0, 0, 5, 5]") == [1, -0.5]


def examples_of(project, rows, **recipe):
    own = load_recipe(project.with_stem("sft")).model_dump(exclude_unset=True)
    settings = load_recipe(own | {"data": {"train": rows}, "images": {}} | recipe)
    return Job(settings, model_info(settings)).tasks[""].train


def test_no_image_is_doubled_or_lost(photo_project):
    other = tiny_vision.photo(1)
    chat = [{"role": "user", "content": [{"type": "image", "image": CLEAN}]}, {"role": "assistant", "content": "A"}]
    assert len(examples_of(photo_project, [{"messages": chat, "images": [CLEAN]}]).episodes(0)[0].images) == 1
    with pytest.raises(grouptune.InputError, match="empty places for 0 images, and the row has 1"):
        examples_of(photo_project, [{"messages": chat, "images": [other]}])

    pair = {"prompt": "Q", "completion": "A"}
    examples = examples_of(photo_project, [pair | {"image": CLEAN}, pair | {"images": [CLEAN, other]}, pair])
    assert [len(examples.prompt(row).images) for row in range(3)] == [1, 2, 0]
    assert examples.prompt(2).content == [{"role": "user", "content": "Q"}]
    with pytest.raises(grouptune.InputError, match="both 'image' and 'images'"):
        examples_of(photo_project, [pair | {"image": CLEAN, "images": [other]}])


def test_a_template_that_reads_plain_text_is_given_it():
    parts = tiny_vision.template("<image>").replace(
        "{% for p", "{% if message.role != 'system' and message.content is not string %}{% for p"
    )
    template = parts.replace(
        "{% endfor %}<|im_end|>", "{% endfor %}{% else %}{{ message.content }}{% endif %}<|im_end|>"
    )
    codec = Codec(tiny.make_tokenizer(template), frozenset({2}))
    assert "system\nBe brief.<|im_end|>" in codec.render([{"role": "system", "content": "Be brief."}], as_prompt=False)


@pytest.mark.parametrize("option", ["max_image_size=16", "size={longest=5}", 'do_image_splitting="false"'])
def test_a_bad_processor_option_is_refused(photo_project, option):
    with pytest.raises(grouptune.InputError, match=r"images\.processor"):
        job(photo_project, [GOOD], f"images.processor.{option}")


@pytest.mark.parametrize("method", ["grpo", "sft"])
@pytest.mark.slow
def test_evaluation_holds_few_pictures_and_scores_them_all(photo_project, method, monkeypatch):
    rows = [{"image": tiny_vision.photo(seed), "bbox": GOOD["bbox"]} for seed in range(30)]
    datasets.Dataset.from_list(rows).to_parquet(photo_project.parent / "many.parquet")
    settings = [photo_project.with_stem(method), "data.eval=many.parquet", "sampling.eval_temperature=1"]
    monkeypatch.setattr("grouptune.methods.protocol.IMAGE_ROWS_AT_ONCE", 30)
    whole = grouptune.evaluate(*settings)

    seen, alive = [], []

    def watching(cell, folder):
        if not any(cell is known() for known in seen):
            seen.append(weakref.ref(cell))
        alive.append(sum(known() is not None for known in seen))
        return open_photo(cell, folder)

    monkeypatch.setattr("grouptune.data.images.placeholders.open_photo", watching)
    monkeypatch.setattr("grouptune.methods.protocol.IMAGE_ROWS_AT_ONCE", 4)
    in_parts = grouptune.evaluate(*settings)
    assert 4 <= max(alive) <= 9
    names = [name for name in whole if "second" not in name and "runtime" not in name]
    assert [in_parts[name] for name in names] == pytest.approx([whole[name] for name in names], abs=1e-5)


def test_check_shows_a_prompt_with_an_image_and_scores_written_boxes(photo_project):
    recipe = load_recipe(photo_project, ['rewards=[{use="iou"}]'])
    assert "[4 image tokens]" in check_recipe(recipe).example[0]
    (answers := photo_project.parent / "photos" / "mine.txt").write_text("[100, 250, 500, 500]\n")
    assert [each.reward for each in score_answers(recipe, answers).values()] == pytest.approx([0.5], abs=0.01)
    answers.with_suffix(".csv").write_text("completion,bbox\nnone,[]\n")
    with pytest.raises(grouptune.InputError, match="0 gold boxes"):
        score_answers(recipe, answers.with_suffix(".csv"))


def test_an_image_column_is_found_in_any_case_and_its_absence_is_told(photo_project, caplog):
    pair = {"prompt": "Q", "completion": "A"}
    assert examples_of(photo_project, [pair | {"Image": CLEAN}]).has_images
    assert "No row has an image" not in caplog.text
    assert not examples_of(photo_project, [pair | {"photo": CLEAN}]).has_images
    assert "No row has an image" in caplog.text
