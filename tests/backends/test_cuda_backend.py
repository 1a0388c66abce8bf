"""The CUDA engine as a whole. Without a GPU, a captured step is its fused trace, under the interpreter."""

import gc
import time
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny_sampling import LONG, NEVER, Conversations, assert_same_episodes
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from grouptune.engine.sampling.runner import ModelRunner

triton = pytest.importorskip("triton")

import tiny_cuda
from triton.runtime.interpreter import InterpretedFunction

from grouptune.backends.cuda import graphs, tracing
from grouptune.backends.cuda.attention import KernelPlan
from grouptune.backends.cuda.backend import FAST_PATHS, CudaCapture
from grouptune.backends.protocol import FastPath
from grouptune.engine.parallel.workers import ALONE
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.startup import timed_paths
from grouptune.engine.startup.assembly import tree_path
from grouptune.engine.startup.verification import verified_backend

without_gpu = pytest.mark.skipif(tiny_cuda.ON_GPU, reason="it stands in for a part of the GPU")
with_gpu = pytest.mark.skipif(not tiny_cuda.ON_GPU, reason="only a GPU can show this")


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """So that it grows under the captured steps."""
    monkeypatch.setattr("grouptune.engine.sampling.kv_cache.FIRST_NODES", 1)


@pytest.fixture
def captures(monkeypatch):
    """The result of each capture."""
    results, capture = [], CudaCapture.record
    monkeypatch.setattr(CudaCapture, "record", lambda *arguments: results.append(capture(*arguments)) or results[-1])
    return results


def make_model(family="llama", lora=False, **changes):
    model = tiny.make_model(family, **changes)
    if lora:
        get_peft_model(model, LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False))
    return model


def engines(model):
    backend = tiny_cuda.backend()
    return tiny.engine(model, backend), tiny.engine(model, backend.with_fast_paths(()))


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_the_update_gives_the_stock_models_gradients(monkeypatch, family):
    model, episodes, plans = make_model(family), tiny.random_episodes(5, longest=12), []
    engine, attend = engines(model)[0], KernelPlan.attend
    monkeypatch.setattr(KernelPlan, "attend", lambda plan, *rest: plans.append(plan) or attend(plan, *rest))
    logprobs = tiny.logprobs(engine, episodes), tiny.stock_logprobs(model, episodes)
    gradients = [each.mean().backward() or tiny.take_gradients(model) for each in logprobs]
    assert len(plans) == 2
    assert_close(*logprobs, atol=1e-4, rtol=0)
    assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3", True),
        *(pytest.param(family, False, marks=pytest.mark.slow) for family in ["qwen2", "gemma2", "gemma3_text", "gpt2"]),
    ],
)
def test_bursts_draw_what_the_reference_does_and_follow_new_weights(captures, family, lora):
    model = make_model(family, lora, num_hidden_layers=1 if lora else 2)
    prompts = [(LONG, 19), (LONG, 2), (LONG[:32], 1), ((7,), 9), ((7,), 5), ((*LONG[:9], 4), 6)]
    requests = [Request(prompt, most, key) for key, (prompt, most) in enumerate(prompts)]
    options = Distribution(0.8, top_k=3), StopRules(frozenset(range(11, 25))), 4  # rows and pages are used again
    ours, reference = engines(model)
    before = sample(ours.sampler, requests, *options)
    assert_same_episodes(before, sample(reference.sampler, requests, *options))

    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    after = sample(ours.sampler, requests[3:5], *options)
    assert_same_episodes(after, sample(reference.sampler, requests[3:5], *options))
    assert after[0].logprobs[0] != before[3].logprobs[0]
    assert [replay is not None for replay in captures] == [True]
    assert not any(tensor.untyped_storage().nbytes() for tensor in ours.sampler._runner._cache.by_node.tensors)


@pytest.mark.slow
def test_a_repetition_penalty_counts_the_tokens_of_its_own_burst(captures):
    requests, rules = [Request((7, 8), 7, key) for key in range(2)], StopRules(frozenset())
    ours, reference = engines(make_model(num_hidden_layers=1))
    found, expected, plain = (
        sample(engine.sampler, requests, Distribution(repetition_penalty=penalty), rules, 2)
        for engine, penalty in ((ours, 0.05), (reference, 0.05), (reference, 1.0))
    )
    assert_same_episodes(found, expected)
    assert [item.tokens for item in found] != [item.tokens for item in plain]
    assert [replay is not None for replay in captures] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
def test_a_recurrent_state_stops_with_its_answer_in_the_middle_of_a_burst(captures, family):
    options = StopRules(frozenset(range(11, 110))), Distribution(top_k=3)
    found, expected = (Conversations(5, 3, 6).play(engine, *options, 4) for engine in engines(make_model(family)))
    assert_same_episodes(found, expected)
    assert {1, 6} < {len(item.loss_positions) for item in found}
    assert [replay is not None for replay in captures] == [True]


@pytest.mark.slow
def test_conversations_pause_and_stop_as_the_references_do(captures):
    rules = StopRules(frozenset(range(11, 50)), ["7"], lambda ids: "".join(str(token % 10) for token in ids))
    found, expected = (
        Conversations(3, 2, 6).play(engine, rules) for engine in engines(make_model(num_hidden_layers=1))
    )
    assert_same_episodes(found, expected)
    assert len({item.stop for item in found}) == 3
    assert [replay is not None for replay in captures] == [True]


class Counts:
    """What a GPU would see: kernel launches, and waits of the host. Triton's kernels are counted and not run."""

    def __init__(self, monkeypatch):
        self.seen = seen = Counter()

        def launch(kernel, *arguments, **options):
            seen["launches"] += 1
            with _disable_current_modes():
                if kernel.fn.__name__ == "race":  # the host reads these
                    for result, value in zip(arguments[11:14], (arguments[9][:, 0] * 1000 % 256, 0, 0), strict=True):
                        result[:] = value

        class Launches(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
                is_free = "empty" in name or (not function._schema.is_mutable and _shares_memory(result, args))
                seen["launches"] += not is_free
                seen["waits"] += tracing._waits(function, args, kwargs or {}) and name != "_local_scalar_dense"
                return result

        class Waits(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                name, kwargs = getattr(function, "__name__", ""), kwargs or {}
                is_upload = name == "to" and any(isinstance(each, torch.device) for each in args)
                is_upload = is_upload and not args[0].untyped_storage().resizable()  # numpy's memory
                seen["waits"] += name in tracing.HOST_READS or is_upload or (name == "tensor" and "device" in kwargs)
                return function(*args, **kwargs)

        def download(_, tensor):
            seen["downloads"] += 1  # the host waits for this copy alone, while the next burst runs
            with torch._C.DisableTorchFunction():
                return tensor.numpy().copy

        monkeypatch.setattr(tiny_cuda.InterpretedRuntime, "download", download)
        monkeypatch.setattr(InterpretedFunction, "run", launch)
        self._modes = Launches, Waits

    @contextmanager
    def counting(self):
        self.seen.clear()
        with self._modes[0](), self._modes[1]():
            yield self.seen


def _shares_memory(result, args):
    pair = result[0] if isinstance(result, list | tuple) else result, args[0] if args else None
    places = [each.untyped_storage().data_ptr() for each in pair if isinstance(each, torch.Tensor)]
    return len(places) == 2 and places[0] == places[1]


@without_gpu
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen2", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("qwen2", False), ("llama", False), ("qwen3", False), ("qwen3", True), ("gemma3_text", True)]
        ),
    ],
)
def test_a_token_on_28_layers_takes_400_launches_and_eight_more_a_layer_with_lora(monkeypatch, captures, family, lora):
    engine = tiny.engine(make_model(family, lora, num_hidden_layers=28), tiny_cuda.backend(torch.bfloat16))
    counts = Counts(monkeypatch)

    def counted(tokens):
        with counts.counting() as seen:
            sample(engine.sampler, [Request(LONG, tokens, key) for key in range(8)], Distribution(), NEVER, 8)
        return Counter(seen)

    sample(engine.sampler, [Request(LONG, 2, 0)], Distribution(), NEVER, 8)
    short, long = counted(8), counted(24)
    per_token = (long["launches"] - short["launches"]) / 16
    print(f"{family}, LoRA {lora}: {per_token} launches for a token")
    assert 28 * 9 < per_token <= (400 if family == "gemma3_text" else 330) + 28 * (8 + (family == "qwen2")) * lora
    assert (short["waits"], short["downloads"], long["waits"], long["downloads"]) == (0, 2, 0, 6)
    with counts.counting() as seen:
        Conversations(1, 3, 8).play(engine)
    assert (seen["waits"], seen["downloads"]) == (0, 6)
    assert [replay is not None for replay in captures] == [True]


@without_gpu
def test_all_batch_sizes_are_captured_at_once_and_serve_any_length(monkeypatch, captures):
    Counts(monkeypatch)
    engine = engines(make_model())[0]
    for answers, prompt in ((1, (5,)), (20, LONG), (9, LONG * 120)):
        sample(engine.sampler, [Request(prompt, 3, key) for key in range(answers)], Distribution(), NEVER, 32)
        assert len(captures) == 3


@pytest.mark.parametrize(
    ("family", "changes", "operation"),
    [
        ("qwen2_moe", {"experts_implementation": "eager"}, ""),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "Tensor.__bool__"),
    ],
)
def test_a_model_that_waits_for_the_device_is_found_out_before_any_capture(
    monkeypatch, caplog, family, changes, operation
):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    requests = [Request((5, 6), 3, key) for key in range(2)]
    pair = engines(make_model(family, num_hidden_layers=1, **changes))
    assert_same_episodes(*(sample(engine.sampler, requests, Distribution(), NEVER, 2) for engine in pair))
    assert caplog.text.count(f"step is not used, because the model waits for the device in {operation}") == 1


@without_gpu
@pytest.mark.parametrize("failing_run", [2, 3, None])
def test_a_failed_capture_ends_and_leaves_the_callers_stream(monkeypatch, failing_run):
    own, side = (SimpleNamespace(wait_stream=lambda _: None, name=name) for name in ("own", "side"))
    state = SimpleNamespace(stream=own, is_capturing=False, mode=0, runs=0)

    @contextmanager
    def on_stream(stream):
        state.stream = stream
        try:
            yield
        finally:
            state.stream = own

    def end():
        state.is_capturing = False
        raise RuntimeError("the capture was invalidated")

    def step():
        assert not gc.isenabled()
        state.runs += 1
        if state.runs == failing_run:
            raise RuntimeError("called a synchronizing CUDA operation" if state.mode else "not permitted")

    graph = SimpleNamespace(capture_begin=lambda **_: setattr(state, "is_capturing", True), capture_end=end)
    fakes = {"CUDAGraph": lambda: graph, "stream": on_stream, "current_stream": lambda: state.stream}
    fakes |= {"get_sync_debug_mode": lambda: state.mode, "set_sync_debug_mode": lambda to: setattr(state, "mode", to)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(Exception, match={2: "waits for the device", 3: "not permitted", None: "invalid"}[failing_run]):
        graphs.capture_graph(step, side)
    assert (state.stream, state.is_capturing, state.mode, state.runs) == (own, False, 0, failing_run or 3)
    assert gc.isenabled()


def test_a_trace_keeps_none_of_its_results():
    def step():
        doubled = ones * 2
        results.append(weakref.ref(doubled))
        total.copy_(doubled + 1)

    ones, total, results = torch.ones(3, device=tiny.DEVICE), torch.zeros(3, device=tiny.DEVICE), []
    with torch.inference_mode():
        graph = tracing.trace(step)
        assert results[0]() is None
        ones.fill_(2)
        tracing.runnable(graph)()
    assert total.tolist() == [5] * 3


@without_gpu
def test_a_samplers_graphs_go_with_it_and_do_not_wait_for_the_collector(monkeypatch):
    Counts(monkeypatch)
    sampler = engines(make_model(lora=True))[0].sampler
    gc.disable()
    try:
        sample(sampler, [Request(LONG, 3, 0)], Distribution(), NEVER, 8)
        parts = [weakref.ref(each) for each in (*sampler._runner._steps._steps.values(), sampler._runner._merged)]
        del sampler
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@without_gpu
def test_small_batches_stay_captured_if_a_larger_one_cannot_be(monkeypatch, captures):
    def waits_with_many_rows(_, inputs):
        if inputs[0].shape[1] > 8:
            inputs[0].sum().item()

    Counts(monkeypatch)
    engine, bursts = engines(make_model())[0], []
    engine.policy.model.model.norm.register_forward_pre_hook(waits_with_many_rows)
    own = ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "decode", lambda *given: bursts.append(len(given[1])) or own(*given))
    for answers in (12, 5):
        sample(engine.sampler, [Request((key,), 3, key) for key in range(answers)], Distribution(), NEVER, 32)
    assert ([replay is not None for replay in captures], bursts[:1]) == ([True, False], [5])


@with_gpu
def test_the_gpu_works_on_after_a_failed_capture():
    ones, stream = torch.ones(4, device=tiny.DEVICE), torch.cuda.current_stream()
    with pytest.raises(tracing.NotCapturableError):
        graphs.capture_graph(ones.nonzero, torch.cuda.Stream())
    with pytest.raises(RuntimeError):
        graphs.capture_graph(lambda: torch.cuda.is_current_stream_capturing() and ones.nonzero(), torch.cuda.Stream())
    assert torch.cuda.current_stream() == stream
    assert ones.sum() == 4


@with_gpu
def test_the_gpus_queue_is_never_drained_while_sampling(recwarn):
    engine, requests = engines(make_model(lora=True))[0], [Request(LONG, 64, key) for key in range(8)]
    sample(engine.sampler, requests, Distribution(), NEVER, 8)
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        sample(engine.sampler, requests, Distribution(), NEVER, 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [warning for warning in recwarn if "called a synchronizing" in str(warning.message)]


def test_attention_never_goes_to_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    tiny_cuda.backend()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_each_path_is_checked_at_start_up_and_gives_way_with_a_notice(monkeypatch, caplog):
    def chosen():
        parts_on = lambda each: tree_path(policy.on(each), None)  # noqa: E731
        return verified_backend(tiny_cuda.backend(), parts_on, ALONE, samples=True).fast_paths

    policy, attend = engines(make_model(num_hidden_layers=1))[0].policy, KernelPlan.attend
    assert (chosen(), caplog.text) == (list(FAST_PATHS), "")
    monkeypatch.setattr(KernelPlan, "attend", lambda plan, query, *rest: attend(plan, -query, *rest))
    assert set(FAST_PATHS) - set(chosen()) == {FastPath.ATTENTION, FastPath.CAPTURE}
    assert (
        "The tree attention kernel is not used, because the outputs of model.layers.0.self_attn.o_proj are"
        in caplog.text
    )
    assert "The captured decode step is not used, because the sampler's log-probs are off by" in caplog.text


@without_gpu
@pytest.mark.parametrize(("attention_seconds", "is_kept"), [(0.5, True), (1.1, True), (3, False)])
def test_a_kernel_that_is_right_but_slower_gives_way(monkeypatch, caplog, attention_seconds, is_kept):
    def attend(plan, *arguments):
        clock.now += attention_seconds - 1
        return own(plan, *arguments)

    def tick():
        clock.now += 1
        return clock.now

    Counts(monkeypatch)
    policy, own, clock = engines(make_model())[0].policy, KernelPlan.attend, SimpleNamespace(now=time.time())
    monkeypatch.setattr(KernelPlan, "attend", attend)
    monkeypatch.setattr("grouptune.backends.trials.time", SimpleNamespace(perf_counter=tick))
    chosen = timed_paths.timed_backend(policy.backend, lambda each: tree_path(policy.on(each), None), ALONE, False)
    assert (FastPath.ATTENTION in chosen.fast_paths) == is_kept
    assert ("it takes 3.0 times as long" in caplog.text) != is_kept
