"""benchmarks/families.py, and a few families for each cause that once kept a model from sharing or made it wrong."""

import families
import pytest
import shrinking
import tiny
import torch
from families import Outcome, Result, check_family
from torch.testing import assert_close

from grouptune.engine.startup import probe


def assert_right(result, outcome):
    assert (result.outcome, result.notices) == (outcome, []), result
    assert list(result.errors) == ["log-probs", "gradients", "sampler", "LoRA"]
    assert max(result.errors.values()) < 1e-4, result


@pytest.mark.parametrize(
    "family",
    [
        "modernbert-decoder",  # more layers between the trunk and the projection
        "hyperclovax",  # multiplies by the config value by which others divide
        "bart",  # these two count their tokens for their positions
        "marian",
        "moshi",  # ignores a window that is as long as its context
    ],
)
def test_it_shares_and_is_right(family):
    assert_right(check_family(family), Outcome.TREE)


def test_a_traced_head_works_with_activation_checkpointing_in_low_precision():
    model, episodes = shrinking.tiny_model("modernbert-decoder"), [tiny.episode(range(10, 40), [7, 8, 9])]
    expected = tiny.stock_logprobs(model, episodes)
    engine = tiny.engine(model, tiny.backend(dtype="bfloat16"), checkpointed=True)
    (logprobs := tiny.logprobs(engine, episodes)).sum().backward()
    torch.testing.assert_close(logprobs, expected, atol=0.1, rtol=0)
    assert all(gradient.any() for gradient in engine.weights.gradients().values())


def test_a_window_that_no_layer_reads_is_not_applied():
    assert_right(check_family("llama", sliding_window=shrinking.WINDOW), Outcome.TREE)


def test_a_cap_that_the_config_does_not_describe_is_measured():
    model = shrinking.tiny_model("xlstm", output_logit_soft_cap=3.0)
    head = tiny.engine(model).policy.head
    assert head.layer is model.lm_head
    assert (head.scale, head.softcap) == pytest.approx((1, 3))


def test_a_model_that_takes_all_padding_to_be_on_the_left_is_right():
    assert_right(check_family("kolibri1_1"), Outcome.PADDED)


def test_a_model_that_padding_changes_reads_each_text_alone(caplog):
    model = tiny.make_model()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * (len(output) + 1))
    engine, episodes = tiny.engine(model), tiny.random_episodes(1)
    logprobs = tiny.logprobs(engine, episodes), tiny.stock_logprobs(model, episodes)
    assert_close(*logprobs, atol=1e-4, rtol=1e-4)
    assert_close(*(each.mean().backward() or tiny.take_gradients(model) for each in logprobs), atol=1e-4, rtol=1e-3)
    assert "other logits in a padded batch" in caplog.text


@pytest.mark.parametrize(
    ("family", "reason"), [("roberta", "`generate` gives other log-probs"), ("reformer", "fails a trial pass")]
)
def test_it_is_refused_at_start_up(family, reason):
    result = check_family(family)
    assert result.outcome is Outcome.REFUSED
    assert reason in result.reason


def test_the_script_sees_a_window_that_the_probe_misses(monkeypatch):
    monkeypatch.setattr(probe, "PROBE_WINDOW", shrinking.WINDOW)
    monkeypatch.setattr(probe, "_drop_stray_window", lambda model: None)
    result = check_family("llama", sliding_window=shrinking.WINDOW)  # its layers ignore that
    assert (result.outcome, result.is_faulty) == (Outcome.TREE, True)
    assert result.errors["gradients"] > 0.01


def test_a_model_that_stays_large_is_never_allocated():
    assert "still has" in check_family("llama", vocab_size=10**10).reason


def test_the_table_groups_families_and_names_the_faulty():
    results = [
        Result("b", Outcome.PADDED, "its logits on a tree are off by 2.1", {"log-probs": torch.nan}),
        Result("a", Outcome.PADDED, "its logits on a tree are off by 0.3", {"log-probs": 1e-6}),
    ]
    table = families.markdown(results)
    assert "| Padded | Its logits on a tree are off | a, b |" in table
    assert "after start-up: b." in table


@pytest.mark.slow
def test_no_family_is_wrong_or_fails_after_start_up():
    results = list(families.check_families(list(families.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
    assert [str(result) for result in results if result.is_faulty] == []
    assert sum(result.outcome is Outcome.TREE for result in results) > len(results) / 2
