"""The CPU kernels, beside fp32 arithmetic on the same bf16 values."""

import copy
from dataclasses import replace

import pytest
import test_vision
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

import grouptune
from grouptune.models.head import Head
from grouptune.models.native import elementwise, layers, library, softmax
from grouptune.models.native.attention import attend, tower_attention
from grouptune.models.native.linear import linear
from grouptune.models.native.recording import Recording
from grouptune.models.probe import choose_policy
from grouptune.models.tape import Tape
from grouptune.models.weights import MasterWeights
from grouptune.sampling.completions import Request, StopRules
from grouptune.sampling.draws import Distribution, draw
from grouptune.sampling.protocol import sample

pytestmark = pytest.mark.skipif(not library.kernels() or tiny.DEVICE.type != "cpu", reason="they do not run here")
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "vocab_size": 320, "initializer_range": 0.05}


@pytest.fixture(autouse=True)
def two_threads():
    """`make test` allows one, which would hide a fault in how a kernel divides its work."""
    allowed = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(allowed)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def numbers(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


def assert_near(found, expected, share=0.01):
    """bf16 keeps 8 bits, and the errors of a sum follow the size of its terms."""
    assert_close(found.float(), expected.float(), rtol=share, atol=share * expected.float().abs().max().item())


def assert_same_function(ours, exact, *inputs):
    found, expected = ours(*inputs), exact(*(tensor.float() for tensor in inputs))
    assert_near(found, expected)
    upstream = torch.randn(found.shape).bfloat16()
    for pair in zip(*(torch.autograd.grad(y, inputs, upstream.to(y.dtype)) for y in (found, expected)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 33, 48, 50, 97, 128])
def test_a_decode_steps_product(tokens):
    inputs, weight, bias = numbers(1, tokens, 128), numbers(192, 128), numbers(192)
    with torch.no_grad():
        for offset in (None, bias):
            expected = F.linear(inputs.float(), weight.float(), offset if offset is None else offset.float())
            assert_close(linear(weight, offset, inputs).float(), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 7, 512, 513, 1031])
def test_weight_gradients_add_up_in_the_master(tokens):
    model = tiny.make_model(**WIDE)
    master = MasterWeights(model, torch.bfloat16).tensors["lm_head.weight"]
    inputs, upstream = numbers(2, tokens, 64), numbers(2, tokens, 320)
    for part in range(2):
        linear(model.lm_head.weight, None, inputs[part]).backward(upstream[part])
    assert_close(master.grad, upstream.flatten(0, 1).float().T @ inputs.flatten(0, 1).float(), atol=1e-3, rtol=1e-5)


def test_a_layers_output_may_be_changed_in_place():
    assert_same_function(
        lambda x, weight, bias: linear(weight, bias, x).mul_(2),
        lambda x, weight, bias: F.linear(x, weight, bias) * 2,
        *(numbers(1, 5, 64), numbers(64, 64), numbers(64)),
    )


def test_qwen_vl_decodes_in_bf16_with_a_head_size_that_does_not_fit():
    policy, _, prompts = test_vision.setting("qwen2_vl")
    MasterWeights(policy.model, torch.bfloat16)
    policy = replace(policy, native=layers.native_forwards(policy.model))
    requests = [Request(prompt.tokens, 9, key, prompt.images) for key, prompt in enumerate(prompts)]
    with policy.one_step(), torch.no_grad():
        episodes = sample(policy, requests, Distribution(), StopRules(frozenset()), 8)
        scored = policy.logprobs(policy.lay_out(episodes))
    assert [value for episode in episodes for value in episode.logprobs] == pytest.approx(scored.tolist(), abs=0.1)


def test_norms_gates_and_rotations():
    assert_same_function(
        lambda x, weight: elementwise.Norm.apply(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, [128], weight, 0.1),
        *(numbers(3, 200, 128), numbers(128)),
    )
    assert_same_function(elementwise.Gate.apply, lambda gate, up: F.silu(gate) * up, numbers(300, 64), numbers(300, 64))
    assert_same_function(elementwise.Gelu.apply, lambda x: F.gelu(x, approximate="tanh"), numbers(300, 64))
    cos, sin = numbers(2, 2, 5, 128).detach()
    assert_same_function(
        lambda x: elementwise.Rotation.apply(x, cos, sin),
        lambda x: llama.apply_rotary_pos_emb(x, x, cos.float(), sin.float())[0],
        numbers(2, 3, 5, 128),
    )


@pytest.mark.parametrize(("seed", "window", "size"), [(0, None, 64), (1, 7, 64), (2, 100, 128), (3, None, 128)])
def test_attention_on_a_tree(seed, window, size):
    episodes, policy = tiny.random_episodes(seed, longest=230), choose_policy(tiny.make_model())
    paths = replace(policy, native={None: None}).lay_out(episodes).plan
    nodes = paths.positions.shape[-1]
    sees = torch.zeros((nodes, nodes), dtype=torch.bool)
    for run in paths._runs:
        for depth, node in enumerate(run.path):
            sees[node, run.path[: depth + 1][-(window or nodes) :]] = True

    def exact(*tensors):
        heads_first = (tensor.transpose(0, 1)[None] for tensor in tensors)
        return F.scaled_dot_product_attention(*heads_first, sees, scale=0.1, enable_gqa=True).transpose(1, 2)

    inputs = numbers(nodes, 6, size), numbers(nodes, 2, size), numbers(nodes, 2, size)
    assert_same_function(lambda *tensors: attend(paths, *tensors, window, 0.1), exact, *inputs)


def test_attention_in_a_tower():
    module = torch.nn.Module()
    module.is_causal = False
    assert_same_function(
        lambda *tensors: tower_attention(module, *tensors, None)[0],
        lambda *tensors: F.scaled_dot_product_attention(*tensors).transpose(1, 2),
        *(numbers(2, 3, 201, 64) for _ in range(3)),
    )


@pytest.mark.parametrize("chunk", [2**26, 1000])
@pytest.mark.parametrize("is_known", [False, True])
def test_the_head(monkeypatch, chunk, is_known):
    monkeypatch.setattr(softmax, "CHUNK_ELEMENTS", chunk)
    rows, tokens = torch.tensor([0, 0, 0, 1, 2, 3, 4, 5, 6]), torch.tensor([5, 5, 299, *range(6)])
    features, weight = numbers(7, 64), (numbers(320, 64) / 4).detach().requires_grad_()

    def exact(features, weight):
        logits = features @ weight.T
        logits = logits + (F.linear(features.bfloat16(), weight.bfloat16()) - logits).detach()  # rounded as ours are
        return (logits[:, :300] * 0.5 / 0.7).log_softmax(-1)[rows, tokens]

    def ours(features, weight):
        projection = torch.nn.Linear(64, 320, bias=False)
        del projection.weight
        projection.weight = weight
        known = exact(features.float(), weight.float()).detach() if is_known else None
        return Head(projection, 300, scale=0.5).logprobs(features, rows, tokens, 0.7, known)

    assert_close(ours(features, weight), exact(features.float(), weight.float()), atol=1e-5, rtol=0)
    assert_same_function(ours, exact, features, weight)


@pytest.mark.parametrize("how", [Distribution(0.7), Distribution(banned=(3, 9)), Distribution(0, banned=(3,))])
def test_draws_are_those_of_the_portable_sampler(monkeypatch, how):
    logits, places = torch.randn(5, 320) * 3, torch.arange(2000)
    logits[0, 4], logits[1, 3], logits[2, 3] = -torch.inf, 9, 300
    found = draw(logits, places % 5, places, places, how)
    monkeypatch.setattr(softmax, "kernels", lambda: None)
    assert_close(vars(found), vars(draw(logits, places % 5, places, places, how)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "replaced"),
    [
        ("llama", {"LlamaAttention", "LlamaMLP", "LlamaRMSNorm"}),
        ("qwen2", {"Qwen2Attention", "Qwen2MLP", "Qwen2RMSNorm"}),
        ("qwen3", {"Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm"}),
        ("mistral", {"MistralAttention", "MistralMLP", "MistralRMSNorm"}),
        ("gemma2", {"Gemma2Attention", "GELUTanh"}),  # its norm has an offset
        ("cohere", {"CohereMLP"}),  # it rotates neighbours
    ],
)
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_whole_model_samples_and_learns_as_the_stock_one(family, replaced, recomputes):
    model = tiny.make_model(family, **WIDE, pad_token_id=5).bfloat16().float()
    stock, policy = copy.deepcopy(model), choose_policy(model, recomputes=recomputes)
    weights = MasterWeights(model, torch.bfloat16)
    policy = replace(policy, native=layers.native_forwards(model))
    assert {type(layer).__name__ for layer in policy.native} - {"Linear", "Embedding"} == replaced

    tape = None if recomputes else Tape(policy.trunk, 500)
    requests = [Request(tuple(range(4, 60 + key // 3 * 20)), 12, key) for key in range(6)]
    episodes = sample(policy, requests, Distribution(), StopRules(frozenset()), 6, tape)
    layout, expected = policy.lay_out(episodes), tiny.stock_logprobs(stock, episodes)
    with tape.replaying(layout) if tape else torch.enable_grad() as replayed:
        found = policy.logprobs(layout)
    assert bool(replayed) != recomputes
    for logprobs in (found, torch.tensor([value for episode in episodes for value in episode.logprobs])):
        assert_close(logprobs, expected, atol=0.02, rtol=0)
    signs = torch.randn(len(found))
    torch.autograd.backward([found, expected], [signs, signs])
    for name, gradient in tiny.take_gradients(stock).items():
        assert_near(weights.tensors[name].grad, gradient, share=0.03)
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize(
    ("family", "repeats"), [("llama", True), ("qwen3", True), ("lora", True), ("gemma2", False), ("qwen2_moe", False)]
)
def test_a_recorded_decode_step_gives_the_models_own_numbers(monkeypatch, family, repeats):
    def run():
        tape = Tape(policy.trunk, 900)
        episodes = sample(policy, requests, Distribution(), StopRules(frozenset()), 20, tape)
        with torch.no_grad(), tape.replaying(layout := policy.lay_out(episodes)) as replayed:
            return episodes, replayed, policy.logprobs(layout).tolist()

    model = tiny.make_model(family.replace("lora", "llama"), **WIDE)
    if family == "lora":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).get_base_model()
    policy = choose_policy(model)
    MasterWeights(model, torch.bfloat16)
    policy, repeat, calls = replace(policy, native=layers.native_forwards(model)), Recording.repeat, []
    requests = [Request((7, 8, 9 + key // 4), 3 + key, key) for key in range(26)]  # the batch fills up, then shrinks
    monkeypatch.setattr(Recording, "repeat", lambda recording: calls.append(repeat(recording)))
    found = run()
    assert (len(calls) > 20) if repeats else not calls
    monkeypatch.setattr("grouptune.sampling.repeats.PATIENCE", 999)
    expected = run()
    assert [episode.tokens[:6] for episode in found[0]] == [episode.tokens[:6] for episode in expected[0]]
    assert found[1]
    assert found == expected or not repeats


@pytest.mark.parametrize("settings", [[], ["method=sft", "data.completion={text}"], ["adapter.rank=4"]])
def test_without_a_compiler_a_run_says_so_and_is_the_same_to_rounding(project, monkeypatch, caplog, settings):
    def curve(name):
        history = grouptune.train(project, "model.name=wide", "model.dtype=bfloat16", *settings, f"output_dir={name}")
        return [row.get("grad_norm", 0) + row.get("eval_loss", 0) for row in history.log_history]

    tiny.save_model(project.parent / "wide", **WIDE)
    expected = curve("with")
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        patch.setattr(library, "FOLDER", project.parent / "kernels")
        library.kernels.cache_clear()
        found = curve("without")
    library.kernels.cache_clear()
    assert caplog.text.count("need a C compiler") == 1
    assert found[:2] == pytest.approx(expected[:2], rel=0.02)
    assert found != expected
