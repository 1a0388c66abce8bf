"""The evaluation loop that all methods share. The stock model and a hand calculation are the oracle."""

import numpy as np
import pytest
import tiny
from transformers import AutoModelForCausalLM

import grouptune

ROWS = [{"prompt": f"Row {n}:", "completion": "xyz"[n % 3] * (1 + n)} for n in range(7)]


@pytest.mark.parametrize("at_once", [2, 256])
def test_the_loss_and_its_error_count_rows_whatever_the_parts(at_once, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("grouptune.methods.protocol.EVAL_ROWS_AT_ONCE", at_once)
    too_long = [{"prompt": "?" * (40 + n), "completion": "x"} for n in range(2)]  # they fill a part of their own
    data = {"train": [{"prompt": "Q", "completion": "x"}], "eval": too_long + ROWS, "max_length": 30}
    model = {"name": model_folder, "dtype": "float32"}
    found = grouptune.evaluate({"method": "sft", "output_dir": tmp_path, "model": model, "data": data})

    stock, encode = AutoModelForCausalLM.from_pretrained(model_folder), tiny.make_tokenizer().encode
    episodes = [tiny.episode(encode(row["prompt"]), [*encode(row["completion"]), 2]) for row in ROWS]
    sums = np.array([-tiny.stock_logprobs(stock, [episode]).sum().item() for episode in episodes])
    counts = np.array([len(episode.loss_positions) for episode in episodes])
    loss = sums.sum() / counts.sum()
    error = np.sqrt(np.square(sums - loss * counts).sum() * 7 / 6) / counts.sum()
    assert (found["eval_loss"], found["eval_loss_stderr"]) == pytest.approx((loss, error), rel=1e-4)
