"""Tiny random models, a tokenizer for them, and the stock model as an oracle. Nothing is downloaded."""

import os
import random
from functools import partial

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grouptune.backends.budget import Budget
from grouptune.backends.choice import choose_backend
from grouptune.core.episodes import Episode
from grouptune.engine.executor import Executor
from grouptune.engine.parallel.workers import ALONE
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.scoring.backward import BackwardPass
from grouptune.engine.scoring.scorers import TreeScorer
from grouptune.engine.startup.assembly import padded_path, tree_path
from grouptune.engine.startup.probe import probe
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.grpo.batch import GrpoBatch
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.models.head import Head
from grouptune.models.policy import Policy, transformer_blocks
from grouptune.models.vision.inputs import Vision
from grouptune.models.weights import MasterWeights

# `make gpu-check` runs the equivalence tests with this set to "cuda".
DEVICE = torch.device(os.environ.get("GROUPTUNE_TEST_DEVICE", "cpu"))
VOCABULARY = 300

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {**SHAPE, "intermediate_size": 48, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARING = {
    "llama": GATED,
    "qwen2": GATED,
    "qwen3": {**GATED, "head_dim": 16},
    "gpt2": {**SHAPE, "n_positions": 512},
    "mistral": {**GATED, "sliding_window": 6},
    "gemma2": {
        **GATED,
        "head_dim": 8,
        "sliding_window": 6,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**GATED, "head_dim": 8, "sliding_window": 6, "query_pre_attn_scalar": 8},
    "granite": {**GATED, "logits_scaling": 4.0},
    "cohere": {**GATED, "logit_scale": 0.25},
    "phi": GATED,  # its head has a bias
    "gpt_oss": {**GATED, "head_dim": 8, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {
        **GATED,
        **EXPERTS,
        "shared_expert_intermediate_size": 16,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 2,
    },
}
DELTA_RULE = {
    **GATED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SPARSE_DELTA_RULE = {**DELTA_RULE, **EXPERTS, "shared_expert_intermediate_size": 16}
STATE_SPACE = {**GATED, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
HYBRID = {
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": SPARSE_DELTA_RULE,
    "qwen3_next": SPARSE_DELTA_RULE,
    "lfm2": {**GATED, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        **STATE_SPACE,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "nemotron_h": {
        **GATED,
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "falcon_h1": {**STATE_SPACE, "mamba_d_ssm": 64},
}
NOT_SHARING = {
    "bloom": SHAPE,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "llama4_text": {**GATED, "head_dim": 8, "intermediate_size_mlp": 48, "attention_chunk_size": 16},
}


def make_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCABULARY,
        "initializer_range": 0.15,  # large enough for a wrong mask or position to show
        "bos_token_id": None,
        "eos_token_id": 2,
        "pad_token_id": None,
        **(SHARING | HYBRID | NOT_SHARING)[family],
        **changes,
    }
    config = AutoConfig.for_model(family, **settings)
    return remembering(AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval())


def remembering(model):
    """A new recurrent layer forgets within a few tokens, or hardly writes, and would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -1)
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-1, 1)
    return model


def make_tokenizer(chat_template=CHAT_TEMPLATE, bos=False):
    """Bytes, and the merges ": " and "ab". <|endoftext|> is 0, <|im_start|> 1, <|im_end|> 2 and <s> 3."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
    merges = [(":", "Ġ"), ("a", "b")]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def save_model(folder, family="llama", tokenizer=None, **changes):
    make_model(family, **changes).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def backend(tuned=True, dtype="float32"):
    chosen = choose_backend(DEVICE, dtype)
    return chosen if tuned else chosen.with_fast_paths(())


def engine(
    model, on=None, *, vocabulary=None, budget=1000, checkpointed=False, processor=None, graph_bytes=0, batching=None
):
    """The engine as a run would assemble it, but without the verifier, which would hide a kernel's fault.

    With `batching`, it takes the padded path even if it could share.
    """
    on, budget = on or backend(), Budget(budget)
    vision = processor and Vision(model, processor, on.with_fast_paths(()), 0, graph_bytes)
    blocks = transformer_blocks(model) if checkpointed else ()
    policy, can_share = probe(Policy(model, on.with_fast_paths(()), Head.of(model, vocabulary), vision, blocks))
    path = tree_path if can_share and not batching else partial(padded_path, batching or Batching.SHARED_PREFILL)
    weights = MasterWeights(model, on.dtype)
    return Executor(*path(policy.on(on), None if checkpointed else budget), weights, ALONE, budget)


def shares(engine):
    return isinstance(engine.scorer, TreeScorer)


def logprobs(engine, episodes, temperature=1.0):
    return engine.scorer.score(episodes, temperature).logprobs


def grpo_batch(episodes, weights, advantages, objective=None, temperature=1.0):
    objective = objective or ObjectiveSettings()
    return GrpoBatch(
        episodes=episodes, weights=weights, advantages=advantages, objective=objective, temperature=temperature
    )


def backward(engine, batch, reference=None):
    return BackwardPass(engine, batch, Stopwatch(engine.backend), reference).run()


def episode(prompt, answer):
    tokens = (*prompt, *answer)
    positions = tuple(range(len(prompt), len(tokens)))
    return Episode(tokens, positions, logprobs=(0.0,) * len(answer), weights_versions=(0,) * len(answer))


def random_episodes(seed, longest=30):
    """Groups under one system message, with repeats, one-token answers, forks and groups of one."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.choice([5, 6, rng.randrange(4, 260)]) for _ in range(count)]

    system, episodes = tokens(rng.choice([0, 3, longest])), []
    for _ in range(rng.randint(1, 4)):
        prompt, answers = system + tokens(rng.randint(1, longest)), []
        for _ in range(rng.choice([1, 3, 6])):
            earlier = rng.choice(answers or [tokens(2)])
            fork = earlier[: rng.randint(0, len(earlier))] + tokens(rng.randint(1, longest))
            answers.append(rng.choice([earlier, earlier[:1], tokens(1), fork, fork]))
        episodes += [episode(prompt, answer) for answer in answers]
    rng.shuffle(episodes)
    return episodes


def stock_logits(model, item, vocabulary=None):
    """The model's own forward pass on one episode: [loss tokens, vocabulary]."""
    logits = model(input_ids=torch.tensor([item.tokens], device=model.device), use_cache=False).logits
    return logits[0, [position - 1 for position in item.loss_positions], :vocabulary].float()


def stock_logprobs(model, episodes, temperature=1.0, vocabulary=None):
    by_episode = [(stock_logits(model, item, vocabulary) / temperature).log_softmax(-1) for item in episodes]
    return torch.cat(
        [rows[range(len(rows)), item.loss_tokens] for rows, item in zip(by_episode, episodes, strict=True)]
    )


def take_gradients(model):
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
    }
    model.zero_grad()
    return gradients
