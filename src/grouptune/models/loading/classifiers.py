"""Lets the engine train a reward model, which is a language model's trunk under a head with one output."""

import copy
import json
from pathlib import Path

import torch
from peft import PeftConfig, TaskType
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from grouptune.core.errors import InputError

HEAD = "score"  # the name that transformers gives it in every decoder
SUFFIX = "ForSequenceClassification"


def is_classifier(network: PreTrainedModel) -> bool:
    return any(kind.__name__.endswith(SUFFIX) for kind in type(network).__mro__)


def scalar_head(network: PreTrainedModel) -> nn.Module:
    return network.get_submodule(HEAD)


def as_language_model(classifier: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """Wrap a sequence classifier as a causal language model that shares its trunk and its scalar head.

    Nothing is copied, so training the result trains the classifier. Its logits come from the embedding table and mean
    nothing, but they let the start-up checks treat it like any other model.
    """
    config = classifier.config
    if (
        not hasattr(classifier, HEAD)
        or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        or config.sub_configs.get("vision_config")
    ):
        raise InputError(f"a reward model must be a causal language model for text, and {config.model_type} is not")
    if config.num_labels != 1:
        raise InputError(f"a reward model has one output, and this has {config.num_labels}; load it with num_labels=1")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id  # transformers finds a text's last token by it
    config.architectures = [type(classifier).__name__]
    table = classifier.get_input_embeddings().weight
    with torch.device("meta"):
        view = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        logits = nn.Linear(table.shape[1], table.shape[0], bias=False)
    logits.weight, view.config = table, config
    view.set_output_embeddings(logits)
    view.register_module(view.base_model_prefix, classifier.base_model)
    view.register_module(HEAD, scalar_head(classifier))
    view.hf_quantizer = getattr(classifier, "hf_quantizer", None)
    return view


def with_trained_head(adapter: PeftConfig) -> PeftConfig:
    """Make a peft config also train and save a classifier's head, which starts out random."""
    adapter.task_type = TaskType.SEQ_CLS
    return adapter


def holds_classifier(folder: str) -> bool:
    """Return whether a local folder holds a sequence classifier, or an adapter for one."""
    if (file := Path(folder, "adapter_config.json")).is_file():
        return bool(json.loads(file.read_bytes()).get("task_type") == TaskType.SEQ_CLS)
    config = json.loads(file.read_bytes()) if (file := Path(folder, "config.json")).is_file() else {}
    return any(name.endswith(SUFFIX) for name in config.get("architectures") or ())
