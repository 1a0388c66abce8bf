"""Models that would train wrongly are refused."""

import pytest
import tiny
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertLMHeadModel, Phi3Config

import grouptune
from grouptune.models.loading.pretrained import load_info


def refuses(project, message, *overrides):
    with pytest.raises(grouptune.InputError, match=message):
        grouptune.train(project.with_stem("sft"), "model.name=start", *overrides)


def test_weights_that_would_stay_random(project):
    file = f"{tiny.save_model(project.parent / 'start')}/model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "lm_head" not in name}, file)
    refuses(project, "lack 1 weights .* lm_head.weight")


def test_an_encoder(project):
    config = BertConfig(vocab_size=tiny.VOCABULARY, intermediate_size=8, **tiny.SHAPE)
    BertLMHeadModel(config).save_pretrained(project.parent / "start")
    tiny.make_tokenizer().save_pretrained(project.parent / "start")
    refuses(project, "not a causal language model")


def test_a_token_without_an_embedding(project):
    tokenizer = tiny.make_tokenizer()
    size = len(tokenizer)
    tokenizer.add_tokens(["comment"])
    tiny.save_model(project.parent / "start", tokenizer=tokenizer, vocab_size=size)
    refuses(project, "line 1: the model has no embedding for the token 'comment'")


def test_a_folder_without_a_tokenizer(project):
    tiny.make_model("gpt2").save_pretrained(project.parent / "start")
    refuses(project, "tokenizer")


def test_longrope_is_used_only_where_its_frequencies_are_fixed(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    Phi3Config(**tiny.SHAPE, **sizes, rope_parameters=rope).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert load_info(str(tmp_path)).context_length == 64
