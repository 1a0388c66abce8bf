"""What the sampler must get right on a GPU: LoRA in bf16, a full memory, and weights that move."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import tiny
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from pretend_gpu import PretendGpu
from tiny_sampling import LONG, NEVER, Conversations, assert_same_episodes, bursting_backend
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from grouptune.backends.cuda import graphs, tracing
from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.backends.protocol import FastPath
from grouptune.engine.sampling import scheduler
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.models.patches import layers, merging

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="the backends that stand in for CUDA are the CPU's")


def merging_backend(dtype=torch.float32):
    backend = bursting_backend(most_rows=32)
    backend.kernels.fast_paths = [FastPath.MERGING]
    return replace(backend, dtype=dtype)


def recorded(episodes):
    return torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])


def followed_shares(family, backend):
    """Return the shares of a very small adapter's fp32 effect in the sampler's and the scorer's bf16 log-probs."""

    def exact_and_scored():
        with torch.no_grad():
            return tiny.stock_logprobs(exact.base_model.model, episodes), tiny.logprobs(engine, episodes)

    model = tiny.make_model(family, hidden_size=128, initializer_range=0.02).bfloat16().float()
    adapter = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    tiny.stock_logprobs(model, tiny.random_episodes(0)).sum().backward()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # as after three of Adam's steps at 1e-5
            parameter.data = 3e-5 * parameter.grad.sign()
    model.zero_grad()
    exact, engine = copy.deepcopy(adapter), tiny.engine(model, backend)
    episodes = sample(engine.sampler, [Request(LONG[:5], 32, key) for key in range(160)], Distribution(), NEVER, 32)
    true, scored = exact_and_scored()
    with adapter.disable_adapter(), exact.disable_adapter():
        true_base, base = exact_and_scored()
    effect = true - true_base
    return engine, [float((each - base) @ effect / (effect @ effect)) for each in (recorded(episodes), scored)]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("merges", [True, False])
def test_in_bf16_sampler_and_scorer_follow_an_adapter_that_peft_would_round_away(family, merges):
    engine, shares = followed_shares(
        family, merging_backend(torch.bfloat16) if merges else tiny.backend(True, "bfloat16")
    )
    assert shares == pytest.approx([1, 1], abs=0.15)
    merged = {layer for group in engine.sampler._runner._merged._groups for layer in group.layers}
    assert merged == set(merging.mergeable_layers(engine.policy.model.model) if merges else ())


def test_peft_rounds_that_adapter_away(monkeypatch):
    monkeypatch.setattr(layers, "lora_patches", lambda *_: [])
    assert max(followed_shares("llama", tiny.backend(True, "bfloat16"))[1]) < 0.6


@pytest.mark.parametrize("budget", [1000, 10])  # with 10, the activation cache lacks most tokens
@pytest.mark.parametrize("tuned", [True, False])
def test_lora_in_bf16_has_the_stock_models_gradient_with_the_samplers_activations(tuned, budget):
    model = tiny.make_model("qwen2").bfloat16().float()
    get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, bias="all"))
    exact, engine = copy.deepcopy(model), tiny.engine(model, tiny.backend(tuned, "bfloat16"), budget=budget)
    with engine.one_step(1):
        episodes = sample(engine.sampler, [Request(LONG[:5], 16, key) for key in range(8)], Distribution(), NEVER, 8)
        scores = engine.scorer.score(episodes)
        scores.logprobs.sum().backward()
    assert scores.are_samplers
    tiny.stock_logprobs(exact, episodes).sum().backward()
    found, expected = (
        torch.cat([each.grad.flatten() for each in own.parameters() if each.requires_grad]) for own in (model, exact)
    )
    assert (found - expected).norm() < 0.08 * expected.norm()


def test_merged_layers_follow_biases_several_adapters_and_their_switches():
    def assert_stock_logprobs():
        episodes = sample(engine.sampler, [Request(LONG, 5, key) for key in range(2)], Distribution(), NEVER, 2)
        torch.testing.assert_close(recorded(episodes), tiny.stock_logprobs(model, episodes), atol=1e-4, rtol=0)
        seen.add(episodes[0].logprobs)

    model, seen, options = tiny.make_model("qwen2"), set(), {"init_lora_weights": False}
    for layer in merging.mergeable_layers(model.model):
        if layer.bias is not None:
            layer.bias.data.normal_()
    adapter = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj"], **options))
    adapter.add_adapter("other", LoraConfig(r=2, use_rslora=True, target_modules=["v_proj", "down_proj"], **options))
    engine = tiny.engine(model, merging_backend())
    for active in (["default"], ["other"], ["other", "default"]):
        adapter.base_model.set_adapter(active)
        assert_stock_logprobs()
    adapter.base_model.disable_adapter_layers()
    assert_stock_logprobs()
    assert len(seen) == 4


def bursting_gpu(most_rows):
    backend = bursting_backend(most_rows, CudaRuntime(torch.device("cuda:0")))
    backend.capture.outlives_caches = False  # or all sizes would be captured at once
    backend.capture.padded_rows = lambda rows: rows if rows <= most_rows else None  # padding would take memory too
    return backend


def answers(engine):
    return sample(engine.sampler, [Request(LONG[:4], 16, key) for key in range(24)], Distribution(), NEVER, 24)


def conversations(engine):
    return Conversations(16, 2, 8).play(engine, batch_size=16)


WIDE_CACHE = {"num_hidden_layers": 10, "head_dim": 512}
WIDE_STATES = {"head_dim": 256, "linear_key_head_dim": 96, "linear_value_head_dim": 96}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "job", "burst_rows"),
    [
        ("llama", WIDE_CACHE, answers, 24),
        ("llama", WIDE_CACHE, conversations, 0),
        ("qwen3_5_text", WIDE_STATES, conversations, 24),
    ],
)
def test_a_job_that_needs_twice_the_free_memory_gives_the_same_samples(
    monkeypatch, caplog, family, shape, job, burst_rows
):
    monkeypatch.setattr(scheduler, "HEADROOM", 4)  # to scale with these short answers
    monkeypatch.setattr(scheduler, "LONGEST_BURST", 4)
    unlimited = tiny.engine(tiny.make_model(family, **shape), bursting_backend(0))
    expected, runner = job(unlimited), unlimited.sampler._runner
    parts = (runner._cache.by_node, runner._tree), (runner._cache.by_slot, runner._states)
    needed = sum(
        rows.capacity * tensor.shape[1:].numel() * tensor.itemsize for cache, rows in parts for tensor in cache.tensors
    )
    with PretendGpu() as gpu:
        engine = tiny.engine(tiny.make_model(family, **shape).to("cuda"), bursting_gpu(burst_rows))
        gpu.capacity = gpu.allocated + needed // 2
        assert_same_episodes(job(engine), expected)
    # The cache keeps to its limit. PyTorch's temporaries, which are large beside so small a model, may cost one retry.
    assert engine.sampler._runner.most_nodes < runner._tree.capacity
    assert caplog.text.count("ran out of memory") <= 1
    assert bool(engine.backend.capture.replays) == bool(burst_rows)


@pytest.mark.parametrize(("keeps_storage", "follows"), [(True, True), (True, False), (False, True)])
def test_a_step_is_traced_again_only_if_it_cannot_follow_weights_that_move(monkeypatch, keeps_storage, follows):
    """FSDP frees a gathered weight's storage after sampling, and gives it other memory for the next step."""
    model, backend, captures, earlier = tiny.make_model(), bursting_backend() if follows else tiny.backend(), [], []
    engine, capture = tiny.engine(model, backend), type(backend.capture).record
    monkeypatch.setattr(type(backend.capture), "record", lambda *given: captures.append(step) or capture(*given))
    monkeypatch.setattr(type(backend.capture), "break_even", 0)
    for step in range(3):
        for parameter in model.parameters():
            earlier.append(parameter.data)
            changed = parameter.data + 0.01 * torch.randn_like(parameter)
            if keeps_storage:
                parameter.untyped_storage().resize_(parameter.untyped_storage().nbytes() + 64)
                parameter.data.copy_(changed)
            else:
                parameter.data = changed
        episodes = sample(engine.sampler, [Request(LONG, 5, step)], Distribution(), NEVER, 1)
        torch.testing.assert_close(recorded(episodes), tiny.stock_logprobs(model, episodes), atol=1e-4, rtol=0)
    assert captures == ([0] if keeps_storage and follows else [0, 1, 2])


def test_under_fsdp_a_graph_is_recorded_again_from_its_trace_when_the_weights_have_moved(monkeypatch, tmp_path):
    def step():
        runs.append(None)
        output.copy_(layer(inputs))

    layer, inputs, output, runs, taken = nn.Linear(4, 4), torch.ones(4), torch.zeros(4), [], []
    made = [mock.Mock() for _ in range(3)]
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock(side_effect=made))
    for name in ("current_stream", "stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), mp_policy=MixedPrecisionPolicy(torch.float32))
        layer._forward_pre_hooks.clear(), layer._forward_hooks.clear()
        layer.unshard()
        with torch.no_grad():
            trace = tracing.trace(step)
            replay = graphs.capture_graph(tracing.runnable(trace), mock.Mock(), tracing.constants(trace))
            for value in (1.0, 2.0):
                replay()
                address = layer.weight.data_ptr()
                layer.reshard()
                layer.weight.to_local().fill_(value), layer.bias.to_local().zero_()
                layer.unshard()
                while layer.weight.data_ptr() == address:  # the allocator gave the same memory back
                    layer.reshard()
                    taken.append(torch.empty(4, 4))
                    layer.unshard()
                replay()
                assert output.tolist() == [4 * value] * 4  # these graphs hold nothing, so recording has computed it
    finally:
        dist.destroy_process_group()
    assert len(runs) == 1
    assert [graph.replay.call_count for graph in made] == [1, 2, 1]
    assert [graph.capture_begin.call_args.kwargs["pool"] for graph in made] == [None, made[0].pool(), made[1].pool()]
