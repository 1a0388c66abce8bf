"""Whole models on the CPU backend: which layers get kernels, captured steps, and the start-up comparison."""

import copy
import functools
import json
import time
import tomllib
from collections import Counter

import pytest
import tiny
import tiny_agents
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

import grouptune
from grouptune.backends.cpu import build, captured_step, library, products
from grouptune.backends.cpu.backend import CpuKernels, cpu_backend
from grouptune.backends.protocol import FastPath
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.models.patches.install import Patch, Stage, patched
from grouptune.models.patches.layers import ROTATION, kernel_patches
from tests.models import test_vision

NEVER = StopRules(frozenset())
ODD = {"hidden_size": 40, "intermediate_size": 51, "head_dim": 10, "vocab_size": 301, "initializer_range": 0.05}


def kernel_backend(dtype=torch.float32):
    return cpu_backend(dtype, library.best_library(dtype))


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, call = Counter(), library.Library.call
    monkeypatch.setattr(
        library.Library, "call", lambda own, name, *rest: (calls.update([name]), call(own, name, *rest))
    )
    return calls


@pytest.fixture
def captures(monkeypatch):
    """Counts the steps that were captured, and those that were replayed."""
    counts, capture, replay = Counter(), captured_step.CpuCapture.record, captured_step._Recorder.replay
    monkeypatch.setattr(
        captured_step.CpuCapture, "record", lambda *given: (counts.update(["captured"]), capture(*given))[1]
    )
    monkeypatch.setattr(captured_step._Recorder, "replay", lambda own: (counts.update(["replayed"]), replay(own)))
    return counts


def patched_kinds(model):
    patches = kernel_patches(model, kernel_backend())
    return {ROTATION if patch.name == ROTATION else type(patch.owner).__name__ for patch in patches} - {
        "Linear",
        "Embedding",
    }


@pytest.mark.parametrize(
    ("family", "replaced"),
    [
        ("llama", {ROTATION, "LlamaMLP", "LlamaRMSNorm"}),
        ("qwen2", {ROTATION, "Qwen2MLP", "Qwen2RMSNorm"}),
        ("qwen3", {ROTATION, "Qwen3MLP", "Qwen3RMSNorm"}),
        ("gemma2", {ROTATION, "GELUTanh", "Gemma2RMSNorm"}),
        ("cohere", {"CohereMLP"}),  # it rotates neighbours, and its norm takes out the mean
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_whole_model_samples_and_learns_as_the_stock_one(kernel_calls, family, replaced, dtype, checkpointed):
    model = tiny.make_model(family, **ODD, pad_token_id=5).bfloat16().float()
    stock, engine = copy.deepcopy(model), tiny.engine(model, kernel_backend(dtype), checkpointed=checkpointed)
    assert patched_kinds(model) == replaced

    requests = [Request(tuple(range(4, 60 + key // 3 * 20)), 12, key) for key in range(6)]
    with engine.one_step(1):
        episodes = sample(engine.sampler, requests, Distribution(), NEVER, 6)
        scores = engine.scorer.score(episodes)
    assert scores.are_samplers != checkpointed
    expected, share = tiny.stock_logprobs(stock, episodes), 1e-4 if dtype == torch.float32 else 0.04
    for logprobs in (scores.logprobs, torch.tensor([value for episode in episodes for value in episode.logprobs])):
        assert_close(logprobs, expected, atol=share / 2, rtol=0)
    signs = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    torch.autograd.backward([scores.logprobs, expected], [signs, signs])
    for name, gradient in tiny.take_gradients(stock).items():
        assert_close(engine.weights.gradients()[name], gradient, rtol=share, atol=share * gradient.abs().max().item())
    assert {"linear", "linear_weight_gradient", "weigh_tokens"} <= kernel_calls.keys()
    assert ("rotate" in kernel_calls, "rms_norm_backward" in kernel_calls) == (family != "cohere",) * 2
    assert ("attend_backward" in kernel_calls) == (family != "gemma2")  # whose scores are capped
    assert not any("forward" in vars(layer) for layer in model.modules())


class Clamped(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-7, 7))


class Dropping(llama.LlamaMLP):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Reworded(llama.LlamaMLP):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(self.up_proj(x) * gate * gate.sigmoid())


class EpsilonOutside(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


def test_a_layer_is_known_by_what_it_computes_and_not_by_its_code():
    config = tiny.make_model().config
    layers = [Clamped(config), Dropping(config), Reworded(config), EpsilonOutside(8), nn.RMSNorm(8, 1e-5), nn.GELU()]
    assert patched_kinds(nn.ModuleList(layers).eval()) == {"Reworded", "RMSNorm"}


def test_patches_wrap_in_the_order_of_their_stages_and_all_come_off():
    def tag(stage):
        return Patch(stage, layer, "forward", lambda forward: lambda x: [*forward(x), stage])

    layer, rotation = nn.Identity(), llama.apply_rotary_pos_emb
    layer.forward = foreign = lambda x: [x]  # another library's patch
    patches = [*map(tag, reversed(Stage)), *kernel_patches(tiny.make_model(), kernel_backend())]
    with patched(patches):
        assert layer("in") == ["in", *Stage]
        assert llama.apply_rotary_pos_emb is not rotation
    with pytest.raises(ZeroDivisionError), patched(patches):
        raise ZeroDivisionError
    assert (layer.forward, llama.apply_rotary_pos_emb) == (foreign, rotation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "is_repeatable"),
    [
        *((name, True) for name in ("llama", "lora", "qwen3", "mistral", "gpt2", "phi")),
        ("gemma2", False),
        ("qwen2_moe", False),
    ],
)
def test_a_captured_step_gives_the_same_bits_and_sees_new_weights(captures, monkeypatch, family, is_repeatable, dtype):
    monkeypatch.setattr(captured_step.CpuCapture, "break_even", 0)

    def run(backend):
        model = tiny.make_model(family.replace("lora", "llama"))
        if family == "lora":
            model = get_peft_model(
                model, LoraConfig(target_modules="all-linear", init_lora_weights=False)
            ).get_base_model()
        engine, results = tiny.engine(model, backend), []
        for version in (1, 2):
            with engine.one_step(version):
                episodes = sample(engine.sampler, requests, Distribution(), NEVER, 20)
                scores = engine.scorer.score(episodes)
            assert scores.are_samplers == (family != "gpt2")
            scores.logprobs.sum().backward()
            results.append((episodes, captures["captured"]))
            for name, gradient in engine.weights.gradients().items():  # which come from the cached activations
                engine.weights.tensors[name].data += 0.01 * gradient.tanh()
            engine.weights.refresh_model()
            engine.weights.drop_gradients()
        return results

    requests = [Request((7, 8, 9 + key // 4), 3 + key, key) for key in range(26)]  # the batch fills up, then shrinks
    backend = kernel_backend(dtype)
    (first, captured), (second, captured_in_all) = run(backend)
    assert (captures["replayed"] > 40) if is_repeatable else not captures["replayed"]
    assert captured == captured_in_all == 3  # 8, 16 and 24 rows, each tried once
    assert first != second
    expected = [episodes for episodes, _ in run(backend.with_fast_paths(set(FastPath) - {FastPath.CAPTURE}))]
    if family in ("gpt2", "phi"):  # PyTorch's own products and norms may round by the number of rows
        stock = tiny.stock_logprobs(tiny.make_model(family), first).tolist()
        sampled = [value for item in first for value in item.logprobs]
        assert sampled == pytest.approx(stock, abs=1e-4 if dtype == torch.float32 else 0.2)
    else:
        assert [first, second] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rare_batch_size_runs_uncaptured_with_the_same_bits(captures, monkeypatch, dtype):
    def run():
        engine = tiny.engine(tiny.make_model(), kernel_backend(dtype))
        with engine.one_step(1):
            episodes = sample(engine.sampler, requests, Distribution(), NEVER, 24)
            engine.scorer.score(episodes).logprobs.sum().backward()
        return episodes, torch.cat([gradient.flatten() for gradient in engine.weights.gradients().values()])

    lengths = [4] * 8 + [7] * 8 + [40] * 8  # a few steps of 24 rows and of 16, and then many of 8
    requests = [Request((7, 8, 9 + key), length, key) for key, length in enumerate(lengths)]
    episodes, gradients = run()
    assert captures["captured"] == 2  # the first size, and the common one
    monkeypatch.setattr(captured_step.CpuCapture, "break_even", 0)
    eager_episodes, eager_gradients = run()
    assert captures["captured"] > 2 + 2
    assert episodes == eager_episodes
    assert torch.equal(gradients, eager_gradients)


def test_steps_are_captured_again_when_the_cache_grows_or_a_weight_moves(captures, monkeypatch):
    monkeypatch.setattr("grouptune.engine.sampling.kv_cache.FIRST_NODES", 16)
    monkeypatch.setattr("grouptune.engine.sampling.decode_steps.FIRST_LONGEST_PATH", 4)
    model = tiny.make_model()
    engine, requests = tiny.engine(model), [Request((7, 8), 60, key) for key in range(3)]
    for _ in range(2):
        before, episodes = captures["captured"], sample(engine.sampler, requests, Distribution(), NEVER, 3)
        sampled = [value for episode in episodes for value in episode.logprobs]
        assert sampled == pytest.approx(tiny.stock_logprobs(model, episodes).tolist(), abs=1e-4)
        assert before < captures["captured"] < captures["replayed"]
        model.model.norm.weight.data = model.model.norm.weight.data * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_vision_model_decodes_with_captured_steps(captures, dtype):
    engine, _, prompts = test_vision.setting("qwen2_vl", on=tiny.backend(dtype=dtype))
    requests = [Request(prompt.tokens, 9, key, prompt.images) for key, prompt in enumerate(prompts)]
    with engine.one_step(1), torch.no_grad():
        episodes = sample(engine.sampler, requests, Distribution(), NEVER, 8)
        scored = tiny.logprobs(engine, episodes).tolist()
    sampled = [value for episode in episodes for value in episode.logprobs]
    assert sampled == pytest.approx(scored, abs=1e-4 if dtype == "float32" else 0.1)
    assert captures["replayed"] == 8


@pytest.mark.parametrize("settings", [[], ["adapter.rank=4"], ["model.dtype=bfloat16"]])
def test_a_run_names_its_backend_and_replays_steps_in_conversations_too(
    tmp_path, model_folder, captures, capsys, caplog, settings
):
    grouptune.train(tiny_agents.recipe(tmp_path, model_folder, tiny_agents.Echo), *settings)
    assert f"cpu backend ({library.usable_instruction_sets()[0].name})" in capsys.readouterr().err
    assert "not used" not in caplog.text
    assert captures["replayed"] > 15


@pytest.mark.parametrize(
    ("kernel", "argument", "dropped"),
    [
        ("linear", 3, FastPath.LINEAR),
        ("linear_weight_gradient", 2, FastPath.LINEAR),
        ("attend_backward", 3, FastPath.ATTENTION),
        ("rms_norm", 2, FastPath.NORM),
        ("swiglu_backward", 3, FastPath.ACTIVATION),
        ("rotate", 3, FastPath.ROTATION),
        ("log_normalisers", 1, FastPath.HEAD),
        ("weigh_tokens", 1, FastPath.DRAWS),
        ("scatter_rows", 1, FastPath.CAPTURE),
    ],
)
def test_a_kernel_that_is_wrong_is_left_out_with_one_notice(project, monkeypatch, caplog, kernel, argument, dropped):
    def faulty(own, name, *arguments):
        call(own, name, *arguments)
        if name == kernel:
            arguments[argument].data.view(-1)[::2] *= 1.1

    def curve(name):
        return [row.get("grad_norm", 0) for row in grouptune.train(project, f"output_dir={name}").log_history[:2]]

    call, expected = library.Library.call, curve("sound")
    monkeypatch.setattr(library.Library, "call", faulty)
    assert curve("faulty") == pytest.approx(expected, rel=1e-4)
    assert [line.partition(" is not used")[0] for line in caplog.messages if "is not used" in line] == [dropped]


def test_the_towers_kernels_are_compared_too(photo_project, monkeypatch, caplog):
    attend = CpuKernels.attend_tiles
    monkeypatch.setattr(
        CpuKernels, "attend_tiles", lambda own, *rest: attend(own, *rest) + (FastPath.TOWER_ATTENTION in own.fast_paths)
    )
    grouptune.train(photo_project, "run.steps=1")
    assert [line.partition(" is not used")[0] for line in caplog.messages if "is not used" in line] == [
        FastPath.TOWER_ATTENTION
    ]


@pytest.mark.parametrize("settings", [[], ["method=sft", "data.completion={text}"], ["adapter.rank=4"]])
def test_an_install_without_kernels_says_so_once_and_trains_the_same(
    project, monkeypatch, caplog, kernel_calls, settings
):
    def curve(name):
        history = grouptune.train(project, *settings, f"output_dir={name}").log_history
        return [row.get("grad_norm", 0) + row.get("eval_loss", 0) for row in history]

    expected, calls = curve("with"), kernel_calls.total()
    with monkeypatch.context() as patch:
        patch.setattr(build, "LIBRARY_FOLDER", project.parent / "empty")
        patch.setattr(library, "_load_best", functools.cache(library._load_best.__wrapped__))
        found = curve("without")
    assert caplog.text.count("without the CPU kernels") == 1
    assert "this install has none" in caplog.text
    assert kernel_calls.total() == calls > 0
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_model_with_large_activations_trains_the_same_in_smaller_micro_batches(project, monkeypatch, kernel_calls):
    def train(name):
        kernel_calls.clear()
        rows = [{"text": letter * 30} for letter in "abc"]
        recipe = {"method": "sft", "model": model, "data": {"train": rows}, "run": {"steps": 1, "prompts_per_step": 3}}
        history = grouptune.train(recipe | {"output_dir": str(project.parent / name)}).log_history
        return history[0]["grad_norm"], kernel_calls["log_normalisers"]

    model = tomllib.loads(project.read_text())["model"] | {"device": "cpu"}
    norm, passes = train("whole")
    monkeypatch.setattr("grouptune.backends.cpu.runtime.CpuRuntime.ample_activation_bytes", 1)
    monkeypatch.setattr("grouptune.engine.startup.memory.MIN_AMPLE_TOKENS", 2)
    assert train("cut") == (pytest.approx(norm, rel=1e-4), passes + 2)


def test_a_missing_compiler_is_reported_and_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no-such-compiler" in str(build.compile_for_this_machine(tmp_path)[0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("has", "cap", "names"),
    [
        (
            "avx2 fma3 avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni avx512_bf16 avx_vnni amx_bf16",
            "AVX512",
            ["AVX512-BF16", "AVX512-VNNI", "AVX-512", "AVX-VNNI", "AVX2"],
        ),
        ("avx2 fma3 avx512_f avx512_bw avx512_dq avx512_vl avx512_bf16 avx_vnni", "AVX2", ["AVX2"]),
        ("avx2 fma3 avx_vnni", "AVX2", ["AVX-VNNI", "AVX2"]),
        ("neon dot", "DEFAULT", ["NEON-DOT", "NEON"]),
        ("avx2 fma3 avx512_f", "AVX2", ["AVX2"]),
        ("neon", "DEFAULT", ["NEON"]),
        ("sse4_2 avx", "DEFAULT", []),
    ],
)
def test_the_instruction_set_follows_the_processor_and_torchs_cap(monkeypatch, has, cap, names):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has.split(), True))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cap)
    assert [instructions.name for instructions in library.usable_instruction_sets()] == names


def test_time_without_a_core_does_not_count_against_a_product(monkeypatch):
    threads, allowed = set(), torch.get_num_threads()

    def working(steps, waits):
        return lambda *_: (threads.add(torch.get_num_threads()), sum(range(steps)), time.sleep(waits))

    for name in ("forward", "input_gradient", "weight_gradient"):
        monkeypatch.setattr(products.TorchProducts, name, working(50_000, 0))
        monkeypatch.setattr(products.KernelProducts, name, working(0, 0.004))
    torch.set_num_threads(3)
    found = products.time_products(library.best_library(torch.float32)), torch.get_num_threads()
    torch.set_num_threads(allowed)
    assert (found, threads) == (([], 3), {1})


def test_a_product_that_torch_wins_is_left_to_it_and_the_choice_is_kept(tmp_path, monkeypatch, kernel_calls):
    """As with AMX. The clock makes our forward product for many tokens slow, and PyTorch's others."""
    clock, kernels = [0.0], library.best_library(torch.float32)

    def taking(seconds):
        return lambda own, inputs, *_: clock.append(clock[-1] + seconds(len(inputs)))

    monkeypatch.setattr("grouptune.backends.trials.CHOICES_FOLDER", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(products.time, "thread_time", lambda: clock[-1])
        for name in ("forward", "input_gradient", "weight_gradient"):
            patch.setattr(products.TorchProducts, name, taking(lambda _: 2))
            patch.setattr(
                products.KernelProducts,
                name,
                taking(lambda rows, name=name: 3 if name == "forward" and rows > 96 else 1),
            )
        assert products.faster_in_torch.__wrapped__(kernels) == ["forward"]
    assert [json.loads(file.read_text()) for file in tmp_path.glob("*.json")] == [["forward"]]
    monkeypatch.setattr(products, "time_products", None)
    mixed = products.KernelProducts(kernels, products.faster_in_torch.__wrapped__(kernels))
    for tokens, calls in ((200, 0), (8, 1)):
        assert_close(mixed.forward(torch.ones(tokens, 5), torch.ones(3, 5), None), torch.full((tokens, 3), 5.0))
        assert kernel_calls["linear"] == calls
