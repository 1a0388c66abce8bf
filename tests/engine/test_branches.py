import random
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_agents import assert_same_gradients

from grouptune.core.episodes import Episode, Stop
from grouptune.engine.scoring.batch import MicroBatch
from grouptune.engine.scoring.branches import BranchBatch
from grouptune.engine.scoring.scorers import TokenScores
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.rloo.method import RlooBatch


def random_turns(seed, count):
    """Turns that continue an earlier one, fork from its middle, repeat its prompt or start afresh."""
    rng, turns = random.Random(seed), []

    def tokens(most):
        return tuple(rng.randrange(4, 260) for _ in range(rng.randint(1, most)))

    for _ in range(count):
        earlier = rng.choice(turns or [tiny.episode(tokens(9), tokens(5))])
        starts = [earlier.tokens + tokens(9), earlier.tokens, earlier.tokens[:3] + tokens(9), tokens(20)]
        turn = tiny.episode(rng.choice([*starts, earlier.tokens[: earlier.loss_positions[0]]]), tokens(6))
        turns.append(replace(turn, logprobs=tuple(-5 - rng.random() for _ in turn.loss_positions)))
    return turns


def drawn(episodes):
    """Each loss token with all that came before it, and its log-prob."""
    pairs = ((item, pair) for item in episodes for pair in zip(item.loss_positions, item.logprobs, strict=True))
    return sorted((item.tokens[: position + 1], logprob) for item, (position, logprob) in pairs)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(), st.integers(1, 9))
def test_joined_turns_hold_each_sampled_token_once_in_its_own_context(seed, count):
    turns = random_turns(seed, count)
    episode = Episode.joined(turns, Stop.DONE)
    assert drawn(episode.branches) == drawn(turns)
    assert episode.loss_tokens == [token for branch in episode.branches for token in branch.loss_tokens]


def test_only_a_turn_that_continues_no_branch_begins_one():
    first, helper = tiny.episode([5, 6], [7]), tiny.episode([9], [8])
    second, fork = tiny.episode([5, 6, 7, 4], [5]), tiny.episode([5, 6, 7, 9], [6])
    branches = Episode.joined([first, helper, second, fork], Stop.DONE).branches
    assert [(branch.tokens, branch.loss_positions) for branch in branches] == [
        (second.tokens, (2, 4)),
        (helper.tokens, (1,)),
        (fork.tokens, (4,)),
    ]


OBJECTIVES = {
    "dapo": {"beta": 0.1},
    "sequence ratio": {"ratio": "sequence", "sampler_correction": "sequence_truncate", "beta": 0.1},
    "vespo": {"loss": "vespo"},
    "rloo": {},
}


@pytest.mark.parametrize("budget", [1000, 30, 1])
@pytest.mark.parametrize(("name", "family"), [*((name, "llama") for name in OBJECTIVES), ("sequence ratio", "bloom")])
def test_any_budget_gives_the_loss_of_whole_episodes_on_the_stock_model(name, family, budget):
    model = tiny.make_model(family)
    engine = tiny.engine(model, budget=budget)
    episodes = [Episode.joined(random_turns(seed, count), Stop.DONE) for seed, count in enumerate([5, 1, 3, 4])]
    branches = [branch for episode in episodes for branch in episode.branches]
    lengths, objective = [len(each.loss_positions) for each in episodes], ObjectiveSettings(**OBJECTIVES[name])
    with torch.no_grad():
        at_start, snapshot = tiny.stock_logprobs(model, branches), engine.weights.snapshot(False)
        scored = engine.read_each(lambda scorer, part: scorer.score(part), episodes)
        torch.testing.assert_close(TokenScores.joined(scored).logprobs, at_start.cpu(), atol=1e-4, rtol=0)
        model.get_output_embeddings().weight.mul_(1.1)  # so that ratios are not 1, nor the KL 0
    batch = tiny.grpo_batch(episodes, torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([1, -1, 0.5, -2]), objective)
    batch = replace(batch, old_logprobs=dict(enumerate(at_start.cpu().split(lengths))))
    batch, reference = RlooBatch(**vars(batch)) if name == "rloo" else batch, snapshot if objective.beta else None

    split = BranchBatch.of(batch, batch.trained(), engine, reference)
    assert bool(split.scores) == (budget < 1000)
    metrics, ours = tiny.backward(engine, split, reference), tiny.take_gradients(model)

    stock = TokenScores(tiny.stock_logprobs(model, branches), 0)
    record = batch.loss(MicroBatch([0, 1, 2, 3], stock, reference and TokenScores(at_start, 0), False))
    record["loss"].sum().backward()
    assert_same_gradients(ours, tiny.take_gradients(model))
    expected = batch.update_metrics({key: values.cpu() for key, values in record.items()})
    expected["loss"] = record["loss"].sum().item()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)
