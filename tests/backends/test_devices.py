"""The choice of a device, and Apple's backend, whose planning runs on the CPU."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import grouptune
from grouptune.backends import choice, trials
from grouptune.backends.budget import Budget
from grouptune.backends.cuda.cards import Card
from grouptune.backends.mps.backend import mps_backend
from grouptune.core.errors import InputError
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample

APPLE = mps_backend(tiny.DEVICE, torch.float32)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(trials, "CHOICES_FOLDER", tmp_path)


@pytest.mark.parametrize("faster", ["mps", "cpu"])
def test_a_mac_takes_the_device_that_wins_a_trial_and_remembers_it(monkeypatch, mac, faster):
    monkeypatch.setattr(choice, "step_seconds", lambda backend: 1 + (backend.device.type != faster))
    assert choice.choose_device().type == faster
    monkeypatch.setattr(choice, "step_seconds", None)
    assert [choice.choose_device(name).type for name in ("auto", "cpu", "mps")] == [faster, "cpu", "mps"]


def test_the_trial_is_short():
    assert 0 < trials.step_seconds(choice.choose_backend(torch.device("cpu"))) < 10


def test_a_recipe_picks_its_device(monkeypatch, mac, project):
    monkeypatch.setattr(choice, "step_seconds", None)
    assert grouptune.train(project, "model.device=cpu").log_history
    with pytest.raises(InputError, match='is "cuda", but PyTorch finds no such device'):
        grouptune.train(project, "model.device=cuda", f"output_dir={project.parent / 'other'}")


def test_a_lack_of_memory_on_mps_halves_the_budget():
    def work(size):
        if size > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17.5 GB, max allowed: 18.1 GB).")
        return size

    assert Budget(8).fit(APPLE, work) == 2


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_padding_changes_no_number(family):
    model, episodes = tiny.make_model(family), tiny.random_episodes(1, longest=60)
    engine = tiny.engine(model, APPLE)
    logprobs = tiny.logprobs(engine, episodes), tiny.stock_logprobs(model, episodes)
    assert tiny.shares(engine)
    assert_close(*logprobs, atol=1e-4, rtol=0)
    assert_close(*(each.mean().backward() or tiny.take_gradients(model) for each in logprobs), atol=1e-4, rtol=0)
    requests = [Request(item.context, 1 + key % 7, key) for key, item in enumerate(episodes)]
    found, expected = (
        sample(each.sampler, requests, Distribution(), StopRules(frozenset()), 11)
        for each in (engine, tiny.engine(model))
    )
    assert [item.tokens for item in found] == [item.tokens for item in expected]


def test_mps_never_writes_a_cache_with_index_copy():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    engine, seen = tiny.engine(tiny.make_model("qwen3_5_text"), APPLE), set()
    with Operations():
        sample(engine.sampler, [Request((5, 6), 3, key) for key in range(2)], Distribution(), StopRules(frozenset()), 2)
    assert seen & {"index_put_", "index_copy_"} == {"index_put_"}


def test_an_amd_gpu_starts_without_the_properties_that_only_nvidias_have(monkeypatch):
    card = SimpleNamespace(major=9, minor=4, multi_processor_count=304)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert Card.of(torch.device("cuda")) == Card(94, 65536, 304)


def test_the_shapes_of_products_stop_growing():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(part in function.__name__ for part in ("mm.", "linear", "attention")):
                seen.add((function, *(each.shape for each in args if isinstance(each, torch.Tensor))))
            return function(*args, **kwargs or {})

    new_shapes = []
    for backend in (APPLE, tiny.backend(tuned=False)):
        engine, seen, counts = tiny.engine(tiny.make_model(num_hidden_layers=1), backend), set(), []
        for length in range(100, 140):
            with Shapes():
                requests = [Request((5,) * length, 2 + key, 4 * length + key) for key in range(3)]
                episodes = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), 8)
                tiny.logprobs(engine, episodes).sum().backward()
            counts.append(len(seen))
        new_shapes.append(counts[-1] - counts[30])
    assert new_shapes[0] == 0
    assert new_shapes[1] > 100
