import json
import os
from pathlib import Path
from unittest import mock

# Triton reads this when it is first imported. Without a GPU, the CUDA kernels run in its interpreter.
if os.environ.get("GROUPTUNE_TEST_DEVICE") != "cuda":
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the interpreter cannot follow an address on a GPU

import pytest
import tiny
import tiny_vision


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, model_folder):
    """A folder as a user would have it. Returns the path of its GRPO recipe; sft.toml is beside it."""
    rows = [{"text": f"comment {number}", "label": "xyz"[number % 3]} for number in range(10)]
    for name, part in (("train", rows[:7]), ("validation", rows[7:])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    (tmp_path / "my_rewards.py").write_text(
        "def letters(completions, **_):\n"
        "    return [sum(c.isascii() and c.isalpha() for c in m[0]['content']) / 6 for m in completions]\n"
    )
    common = f"""
        [model]
        name = {json.dumps(model_folder)}
        dtype = "float32"
        [optimizer]
        learning_rate = 1e-3
        [run]
        steps = 2
        prompts_per_step = 3
        [data]
        train = "train.jsonl"
        eval = "validation.jsonl"
        prompt = "Name it: {{text}}"
    """
    (tmp_path / "sft.toml").write_text(f'method = "sft"\noutput_dir = "sft"\n{common}completion = "{{label}}"\n')
    (tmp_path / "grpo.toml").write_text(f"""output_dir = "run"\n{common}
        [sampling]
        group_size = 4
        max_tokens = 6
        [[rewards]]
        use = "my_rewards.py:letters"
        [[rewards]]
        use = "label"
        weight = 0.5
    """)
    return tmp_path / "grpo.toml"


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("GROUPTUNE_TEST_DATA")):
        pytest.skip("GROUPTUNE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def own_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("grouptune.models.vision.feature_cache.FOLDER", tmp_path.with_name(f"{tmp_path.name}-tower"))


@pytest.fixture(autouse=True)
def kernels_do_all_products(monkeypatch):
    """What a test covers must not depend on a timing."""
    monkeypatch.setattr("grouptune.backends.cpu.backend.faster_in_torch", lambda _: [])


@pytest.fixture
def photo_project(tmp_path):
    """Like `project`, with three photographs of 40 x 24 pixels."""
    tiny_vision.save_model(tmp_path / "model")
    (tmp_path / "photos").mkdir()
    rows = []
    for number in range(3):
        tiny_vision.photo(number).save(tmp_path / "photos" / f"{number}.png")
        rows.append({"image": f"photos/{number}.png", "bbox": [4, 6, 20, 18]})
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "my_rewards.py").write_text(
        "def spread(completion_ids, **_):\n    return [sum(ids) % 11 for ids in completion_ids]\n"
    )
    common = """
        model = { name = "model", dtype = "float32" }
        optimizer = { learning_rate = 1e-3 }
        run = { steps = 2, prompts_per_step = 3 }
        images = { boxes = "bbox", box_format = "xyxy" }
        [data]
        train = "train.jsonl"
        prompt = "Find it."
    """
    (tmp_path / "sft.toml").write_text(f'method = "sft"\noutput_dir = "sft"\n{common}completion = "{{bbox}}"\n')
    (tmp_path / "grpo.toml").write_text(f"""output_dir = "run"
        sampling = {{ group_size = 4, max_tokens = 6 }}
        rewards = [{{ use = "my_rewards.py:spread" }}, {{ use = "iou" }}]
        {common}""")
    return tmp_path / "grpo.toml"


@pytest.fixture(autouse=True)
def own_environment():
    """Trainers set variables for the whole process, such as TensorBoard's folder."""
    with mock.patch.dict(os.environ):
        yield
