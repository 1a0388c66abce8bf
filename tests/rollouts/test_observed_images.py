"""Pictures in observations and tool results, against the stock model on its own processor."""

import base64
import io
import json
import re

import PIL.Image
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file
from tiny_agents import Stage, agent_recipe, ask, assert_same_gradients, recipe, script, user
from tiny_vision import photo

import grouptune
from grouptune.core.episodes import Stop
from grouptune.core.errors import InputError
from grouptune.engine.sampling.tree_sampler import TreeSampler
from grouptune.rollouts.environments.protocol import read_observation
from grouptune.rollouts.environments.tools import reply

PICTURE = photo(0)
IMAGE_PART, MARK = {"type": "image", "image": PICTURE}, {"type": "image"}
SIZES = [(40, 24), (16, 32), (24, 24)]


def text(words):
    return {"type": "text", "text": words}


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Gallery:
    """Four turns. What it shows depends on what it is told, and it draws over each picture that it has shown."""

    def reset(self, seed, row):
        self.turns, self.canvases, self.shown = 0, [], []
        return [self.draw(seed % 5), "Look."]

    def draw(self, number):
        self.shown.append(photo(number, SIZES[number % 3]))
        self.canvases.append(self.shown[-1].copy())
        return self.canvases[-1]

    def step(self, said):
        for canvas in self.canvases:
            canvas.paste("black", (0, 0, *canvas.size))
        self.turns, number = self.turns + 1, sum(said.encode()) % 4
        if self.turns == 4:
            return PICTURE, number, True
        if self.turns == 2:
            return "Nothing.", number, False
        return ["Next ", self.draw(number), " and ", self.draw(0)] if number else self.draw(1), number, False


def stock_logprobs(model, processor, episode, pictures, vocabulary):
    """The processor makes all inputs. It is given the episode's text with one mark for each picture."""
    placeholder = model.config.image_token_id
    ids = torch.tensor([[placeholder if token < 0 else token for token in episode.tokens]], device=model.device)
    inputs = processor(text=[" ".join([processor.image_token] * len(pictures))], images=[pictures], return_tensors="pt")
    types = {name: (ids == placeholder).long() for name in ("token_type_ids", "mm_token_type_ids") if name in inputs}
    inputs = {**inputs.to(model.device), **types, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    logits = model(**inputs, use_cache=False).logits[0, [position - 1 for position in episode.loss_positions]]
    return logits[:, :vocabulary].log_softmax(-1)[range(len(logits)), episode.loss_tokens]


def slow(*families):
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


def vision_recipe(folder, family="idefics3", environment=Gallery, **sections):
    return recipe(folder, tiny_vision.save_model(folder / "model", family), environment, **sections)


@pytest.mark.parametrize("family", ["qwen2_vl", *slow("idefics3", "qwen3_vl", "qwen3_5", "llava", "gemma3")])
def test_logprobs_and_gradients_equal_the_stock_models(tmp_path, monkeypatch, family):
    played, processor = [], tiny_vision.make_processor(family)
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: processor)  # no torchvision

    def keep(environments, **_):
        played.extend(environments)
        return [0] * len(environments)

    shares = family in tiny_vision.SHARING
    images = {"tower": "trained", "expected": not shares}
    stage = Stage(vision_recipe(tmp_path, family, images=images, rewards=[{"use": keep}]), "run.token_budget=600")
    network = stage.engine.policy.model
    assert isinstance(stage.engine.executor.sampler, TreeSampler) == shares
    stage.engine.start_training(1)
    with stage.engine.one_step():
        batch = stage.collect()
        stage.engine.forward_backward(batch)
    ours = tiny.take_gradients(network)
    assert {episode.stop for episode in batch.episodes} == {Stop.DONE}
    assert len({episode.images for episode in batch.episodes[:4]}) > 1

    pairs, vocabulary = zip(batch.episodes, played, strict=True), stage.job.method.vocabulary
    stock = torch.cat([stock_logprobs(network, processor, episode, own.shown, vocabulary) for episode, own in pairs])
    sampled = torch.tensor([value for episode in batch.episodes for value in episode.logprobs], device=stock.device)
    torch.testing.assert_close(sampled, stock, atol=1e-4, rtol=0)
    with torch.no_grad():  # in one micro-batch, whatever their pictures
        torch.testing.assert_close(
            stage.engine.executor.scorer.score(batch.episodes).logprobs, stock, atol=1e-4, rtol=0
        )
    lengths = torch.tensor([len(episode.loss_positions) for episode in batch.episodes])
    (-(stock.cpu() * batch.advantages.repeat_interleave(lengths)).sum() / lengths.sum()).backward()
    assert_same_gradients(ours, tiny.take_gradients(network))


def looking_agent(row, base_url, api_key):
    """A call without a picture, the next with one, and then a new conversation with another."""

    def showing(number):
        url = f"data:image/png;base64,{base64.b64encode(png(photo(number, SIZES[number]))).decode()}"
        return user([text("See "), {"type": "image_url", "image_url": {"url": url}}])

    messages = [user(row["question"])]
    messages += [*ask(base_url, api_key, messages), showing(1)]
    replies = ask(base_url, api_key, messages) + ask(base_url, api_key, [showing(2)])
    return sum(str(replies).encode()) % 7


@pytest.mark.parametrize("family", slow("qwen2_vl", "idefics3", "llava"))
def test_an_agent_may_send_pictures_in_later_calls(tmp_path, monkeypatch, family):
    processor, model = tiny_vision.make_processor(family), tiny_vision.save_model(tmp_path / "model", family)
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: processor)
    stage = Stage(agent_recipe(tmp_path, model, looking_agent, images={"tower": "trained", "expected": True}))
    network, vocabulary = stage.engine.policy.model, stage.job.method.vocabulary
    stage.engine.start_training(1)
    with stage.engine.one_step():
        batch = stage.collect()
        stage.engine.forward_backward(batch)
    ours = tiny.take_gradients(network)

    gains = 0
    for episode, advantage in zip(batch.episodes, batch.advantages, strict=True):
        pictures = zip(episode.branches, ([photo(1, SIZES[1])], [photo(2, SIZES[2])]), strict=True)
        stock = torch.cat([stock_logprobs(network, processor, *pair, vocabulary) for pair in pictures]).cpu()
        torch.testing.assert_close(torch.tensor(episode.logprobs), stock, atol=1e-4, rtol=0)
        gains += stock.sum() * advantage
    (-gains / sum(len(episode.loss_positions) for episode in batch.episodes)).backward()
    assert_same_gradients(ours, tiny.take_gradients(network))


@pytest.mark.slow
@pytest.mark.parametrize("player", ["environment", "agent"])
def test_a_run_resumes_between_two_updates_on_the_same_pictures(tmp_path, player):
    source = vision_recipe(tmp_path, data={"train": [{"image": PICTURE}] * 2})
    if player == "agent":
        source = agent_recipe(tmp_path, source["model"]["name"], looking_agent)
    settings = ["objective.passes=2", "images.tower=trained", "optimizer.adam_epsilon=1e-2"]
    unbroken = grouptune.train(source, *settings, f"output_dir={tmp_path / 'unbroken'}")
    grouptune.train(source, *settings, "run.steps=1")
    resumed = grouptune.train(source, *settings)
    assert resumed.log_history[1]["grad_norm"] == pytest.approx(unbroken.log_history[1]["grad_norm"], rel=1e-4)
    weights = (load_file(run.model_dir / "model.safetensors") for run in (resumed, unbroken))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("observation", "content"),
    [
        (PICTURE, [IMAGE_PART]),
        (("a", PICTURE), [text("a"), IMAGE_PART]),
        ([IMAGE_PART, text("a\ud800")], [IMAGE_PART, text("a?")]),
        ([text("a"), text("b")], "ab"),
        ([{"role": "user", "content": [PICTURE, "a"]}], [IMAGE_PART, text("a")]),
        (
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(b'file').decode()}"}},
            [{"type": "image", "image": b"file"}],
        ),
    ],
)
def test_observations_and_results_take_the_same_forms(observation, content):
    assert read_observation(observation) == [{"role": "user", "content": content}]
    if "role" not in str(observation):
        assert reply("look", observation)["content"] == content


@pytest.mark.parametrize(
    "result",
    [[], ["a", "b"], [{"type": "image", "image": "cat.png"}], [{"type": "text", "text": "a", "id": 1}], b"a", None],
)
def test_other_results_stay_text_and_are_no_observations(result):
    assert reply("look", result)["content"] == str(result)
    with pytest.raises(TypeError, match="must be text, a PIL image"):
        read_observation(result)


def test_pictures_beside_other_values_of_a_result_are_shown():
    assert reply("look", {"screen": PICTURE, "x": 1})["content"] == [IMAGE_PART, text("{'x': 1}")]
    assert reply("look", (PICTURE, 1))["content"] == [IMAGE_PART, text("[1]")]


@pytest.mark.slow
def test_a_tools_picture_follows_the_rows_and_the_first_observations(tmp_path, monkeypatch):
    canvas, given = photo(2), []

    class Camera:
        def __init__(self):
            self.tools = [self.snap]

        def reset(self, seed, row):
            return photo(1)

        def snap(self, number: int):
            """Take a picture.

            Args:
                number: Which.
            """
            canvas.paste(photo(number))
            return [canvas, f"picture {number}"]

    def keep(completions, **_):
        given.extend(completions)
        return [0] * len(completions)

    calls = (json.dumps({"name": "snap", "arguments": {"number": number}}) for number in (3, 4))
    script(monkeypatch, "".join(f"<tool_call>{call}</tool_call>" for call in calls), "done")
    data = {"train": [{"image": PICTURE}], "prompt": "Compare."}
    source = vision_recipe(tmp_path, "idefics3", {"use": Camera, "threads": False}, data=data, rewards=[{"use": keep}])
    changes = ["model.chat_template=with-tools", "sampling.max_tokens=200", "sampling.batch_size=1"]
    stage = Stage(source, *changes, "sampling.group_size=2", "run.prompts_per_step=1")
    episode = stage.collect().episodes[0]
    assert [image.load() for image in episode.images] == [photo(number) for number in (0, 1, 3, 4)]
    assert [token for token in episode.tokens if token < 0] == [
        i.token for i in episode.images for _ in range(i.length)
    ]
    assert re.search(
        r"image tokens.*<tool_response>\npicture 3\n</tool_response>\n.*picture 4", stage.show(episode), re.S
    )
    assert given[0][1] == {"role": "tool", "name": "snap", "content": [MARK, text("picture 3")]}


def test_a_model_without_images_says_so(tmp_path, model_folder):
    class Late(Gallery):
        def reset(self, seed, row):
            return super().reset(seed, row)[1]

    for environment in (Gallery, Late):
        with pytest.raises(InputError, match=r"there is an image, but .* Use a vision-language model"):
            Stage(recipe(tmp_path, model_folder, environment)).collect()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_model_that_was_loaded_for_text_names_the_key(tmp_path, family):
    with pytest.raises(InputError, match=r"loaded for text alone\. Set images\.expected"):
        Stage(vision_recipe(tmp_path, family)).collect()


def test_a_damaged_picture_fails_its_episode_and_a_full_context_ends_it(tmp_path):
    class Faulty(Gallery):
        def step(self, said):
            good = len(said) % 2
            return [{"type": "image", "image": png(PICTURE)[: None if good else 80]}] * 40, 1, False

    batch = Stage(vision_recipe(tmp_path, environment=Faulty), "environment.max_tokens=300").collect()
    assert {episode.stop for episode in batch.episodes} == {Stop.ERROR, Stop.LENGTH}
    assert {len(episode.images) for episode in batch.episodes} == {1}


def test_samples_and_the_report_show_each_messages_pictures(tmp_path):
    grouptune.train(vision_recipe(tmp_path), "run.steps=1")
    group = json.loads((tmp_path / "run/samples/train-000001.jsonl").read_text().splitlines()[0])
    page, seen = (tmp_path / "run/report.html").read_text(), 0
    for answer in group["answers"]:
        said, shown = answer["messages"][:2]
        number = sum(said["content"].encode()) % 4
        thumbnails = [group["images"][place] for place in shown["images"]]
        sizes = [PIL.Image.open(io.BytesIO(base64.b64decode(each))).size for each in thumbnails]
        assert sizes == ([SIZES[number % 3], SIZES[0]] if number else [SIZES[1]])
        assert shown["content"].count("[image]") == len(sizes)
        seen += f'{thumbnails[0]}" alt="Image 1 of the message"' in page
    assert seen == len(group["answers"])
    assert "Image 2 of the prompt" not in page
