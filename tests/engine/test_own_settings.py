"""Requests with settings of their own get the answers that they would get alone, on every kind of sampler."""

from dataclasses import replace

import pytest
import tiny
import torch
from pretend_gpu import PretendGpu
from tiny_sampling import LONG, NEVER, assert_same_episodes, bursting_backend
from transformers import TopPLogitsWarper

from grouptune.backends.cuda.runtime import CudaRuntime
from grouptune.core.episodes import Stop
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution, nucleus
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="the backend that stands in for CUDA is the CPU's")

RULES = StopRules(frozenset([11]), [], lambda ids: "".join(str(token % 10) for token in ids))
HOWS = [Distribution(0.0), Distribution(0.5, top_p=0.8), Distribution(), Distribution(2.0, repetition_penalty=0.3)]
REQUESTS = [
    Request(LONG[: 3 + key], 9, key, how=HOWS[key % 4], stop=("7", "3") * (key > 4), top_logprobs=key % 3)
    for key in range(8)
]


@pytest.fixture(scope="module", params=["tokens", "bursts", "recurrent bursts", "generate"])
def engine(request):
    model = tiny.make_model("lfm2" if "recurrent" in request.param else "llama")
    batching = Batching.SHARED_PREFILL | Batching.LEFT_PADDING if request.param == "generate" else None
    return tiny.engine(model, bursting_backend(8 * ("bursts" in request.param)), batching=batching)


class Batch:
    def __init__(self, completions):
        self._new, self.given = completions, []

    def take(self, patience):
        new, self._new = self._new, []
        return new, []

    def give(self, completion):
        self.given.append(completion)


def together(engine):
    completions = [Completion(request) for request in REQUESTS]
    engine.sampler.generate(Batch(completions), Distribution(), RULES, 8)
    return completions


def test_each_request_has_its_own_distribution_stop_strings_and_likeliest_tokens(engine):
    completions = together(engine)
    assert {each.stop for each in completions} >= {Stop.LENGTH, Stop.STRING}
    assert bool(engine.backend.capture.replays) == bool(engine.backend.capture.most_rows)
    for completion, request in zip(completions, REQUESTS, strict=True):
        plain, rules = Request(request.prompt, 9, request.key), replace(RULES, strings=request.stop)
        assert_same_episodes([completion.episode()], sample(engine.sampler, [plain], request.how, rules, 1))
        with torch.no_grad():
            logits = tiny.stock_logits(engine.policy.model, completion.episode())
        best = (logits / (request.how.temperature or 1)).log_softmax(-1).topk(request.top_logprobs)
        found = [pair for position in completion.top_logprobs[: len(logits)] for pair in position]
        assert [token for token, _ in found] == best.indices.flatten().tolist()
        assert [logprob for _, logprob in found] == pytest.approx(best.values.flatten().tolist(), abs=1e-4)


def test_a_cancelled_answer_comes_back_early_and_leaves_the_others_as_they_were(engine):
    class Leaving(Completion):
        def extend(self, *arguments):
            super().extend(*arguments)
            self.cancel()

    staying = [Request(LONG[:4], 30, key) for key in range(3)]
    leaving, gone = Leaving(staying[0]), Completion(Request(LONG, 30, 0))
    gone.cancel()
    completions = [Completion(request) for request in staying]
    engine.sampler.generate(feed := Batch([leaving, gone, *completions]), Distribution(), NEVER, 3)
    assert (len(feed.given), leaving.stop, gone.stop) == (5, Stop.ERROR, Stop.ERROR)
    assert len(gone.answer) <= 1 <= len(leaving.answer) <= 8
    expected = sample(engine.sampler, staying, Distribution(), NEVER, 1)
    assert_same_episodes([each.episode() for each in completions], expected)


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
def test_top_p_keeps_what_transformers_keeps_but_for_its_choice_among_ties(top_p):
    scores = (torch.randn(6, 3000, generator=torch.manual_seed(0)) * torch.arange(6)[:, None]).bfloat16().float()
    scores[:, 7] = -torch.inf
    kept = nucleus(scores, top_p)
    assert torch.equal(kept.sort().values, TopPLogitsWarper(top_p)(None, scores).sort().values)
    assert ((kept == scores) | kept.isinf()).all()


@pytest.mark.slow
def test_own_settings_work_in_a_gpus_bursts():
    expected = together(tiny.engine(tiny.make_model(), bursting_backend(0)))
    with PretendGpu():
        backend = bursting_backend(8, CudaRuntime(torch.device("cuda", 0)))
        found = together(tiny.engine(tiny.make_model().to("cuda"), backend))
    assert backend.capture.replays
    assert_same_episodes([each.episode() for each in found], [each.episode() for each in expected])
