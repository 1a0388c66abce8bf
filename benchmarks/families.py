"""Compare grouptune with the stock model on a tiny model of each causal LM family in the installed transformers.

Prints the path that each takes and its errors, and exits with 1 if any is wrong or fails after start-up.
"""

import argparse
import logging
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
import transformers
from shrinking import VOCABULARY, WINDOW, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, first_line
from grouptune.engine.executor import Executor
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.scoring.scorers import PaddedScorer, Scorer, TreeScorer, sampled_logprobs
from grouptune.engine.startup.assembly import assemble
from grouptune.engine.startup.probe import probe
from grouptune.models.head import Head
from grouptune.models.loading.pretrained import ModelInfo, load_model
from grouptune.models.lora.adapters import add_adapter, lora_config, unwrap_model
from grouptune.models.policy import Policy
from grouptune.models.settings import AdapterSettings
from grouptune.models.tree_model import TreeModel
from grouptune.recipe.loading import load_recipe
from grouptune.training.job import Job

TOLERANCE = 1e-3
SECONDS_ALLOWED = 120  # for one family
PAGE = Path(__file__).parent.parent / "docs" / "reference/models.md"
TABLES_HEADING = "## Families\n"  # the script writes the rest of the page


class Outcome(StrEnum):
    TREE = "tree"
    PADDED = "padded"
    REFUSED = "refused"  # at start-up, with a message
    UNBUILT = "not built"  # the stock model does not run with the shrunk config
    CRASHED = "crashed"


@dataclass
class Result:
    family: str
    outcome: Outcome = Outcome.UNBUILT
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)  # the largest, by what was compared
    notices: list[str] = field(default_factory=list)

    @property
    def is_faulty(self) -> bool:
        return self.outcome is Outcome.CRASHED or not all(error <= TOLERANCE for error in self.errors.values())

    def __str__(self) -> str:
        errors = "  ".join(f"{name} {error:.0e}" for name, error in self.errors.items())
        parts = f"{self.family:26} {self.outcome:9}", "FAULTY" * self.is_faulty, errors, self.reason, *self.notices
        return "  ".join(filter(None, parts))


def check_family(family: str, **changes: Any) -> Result:
    """Load the family's tiny model and assemble its engine as a GRPO run does, and compare that with the stock model.

    `changes` go to the model's config.
    """
    result, notices = Result(family), BufferingHandler(capacity=1000)
    with tempfile.TemporaryDirectory() as folder:
        try:
            (built := tiny_model(family, **changes)).save_pretrained(folder)
            stock = type(built).from_pretrained(folder, attn_implementation="eager")
            _stock_logprobs(stock, _forked_episodes()[:1])
        except Exception as failure:
            return replace(result, reason=first_line(failure))
        logging.getLogger("grouptune").addHandler(notices)
        try:
            _check_saved_model(folder, stock, result)
        except Exception as failure:
            is_refusal = isinstance(failure, InputError) and result.outcome is Outcome.UNBUILT
            place = traceback.extract_tb(failure.__traceback__)[-1]
            where = "" if is_refusal else f" ({Path(place.filename).name}:{place.lineno})"
            result.outcome = Outcome.REFUSED if is_refusal else Outcome.CRASHED
            result.reason = first_line(failure).replace(folder, family) + where
        finally:
            logging.getLogger("grouptune").removeHandler(notices)
    for notice in dict.fromkeys(record.getMessage() for record in notices.buffer if record.levelno >= logging.WARNING):
        if obstacle := re.search(r"cannot share tokens \((.*)\), so", notice):
            result.reason = result.reason or obstacle[1]
        else:
            result.notices.append(notice)
    return result


def _check_saved_model(folder: str, stock: PreTrainedModel, result: Result) -> None:
    """Fills in `result` as it goes, so that a failure leaves what came before."""
    job = _job()
    model = unwrap_model(load_model(folder, job.recipe.model, torch.device("cpu")))
    engine = assemble(job.engine_plan(), model, shard=False)
    result.outcome = Outcome.TREE if isinstance(engine.scorer, TreeScorer) else Outcome.PADDED
    _compare_step(engine, stock, result.errors)
    _compare_lora(engine, result.errors)


@cache
def _job() -> Job:
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2")
    recipe = {
        "output_dir": "unused",
        "model": {"name": "tiny", "dtype": "float32", "device": "cpu"},
        "data": {"train": [{"prompt": "5 6 7"}]},
        "rewards": [{"use": lambda completions, **_: [0.0] * len(completions)}],
    }
    return Job(load_recipe(recipe), ModelInfo(tokenizer, frozenset([2]), None, VOCABULARY, "tiny", (), None, ""))


def _tokens(count: int, seed: int) -> tuple[int, ...]:
    """Without the lowest and highest ids, which the shrunk configs give to padding and images."""
    return tuple(torch.randint(8, VOCABULARY - 8, (count,), generator=torch.Generator().manual_seed(seed)).tolist())


def _forked_episodes() -> list[Episode]:
    """A trunk of over two windows, two forks a token apart, a late one, and a short text of its own."""
    trunk = _tokens(2 * WINDOW + 9, 0)
    texts = trunk, trunk[:5] + _tokens(WINDOW + 3, 1), trunk[:6] + _tokens(3, 2), trunk[:37] + _tokens(6, 3)
    return [Episode(tokens, tuple(range(1, len(tokens)))) for tokens in (*texts, _tokens(4, 4))]


def _compare_step(engine: Executor, stock: PreTrainedModel, errors: dict[str, float]) -> None:
    """Score a forked tree, and sample and score two groups, whose answers begin before and after a window's end."""
    prompts, forked = (_tokens(WINDOW - 2, 5), _tokens(WINDOW + 7, 5)), _forked_episodes()
    requests = [Request(prompt, 6, key) for key, prompt in enumerate(prompts * 2)]
    with engine.one_step(1):
        sampled = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), len(requests))
        found = torch.cat([engine.scorer.score(episodes).logprobs for episodes in (forked, sampled)])
        gradients = _gradients(engine.policy.model, found)
    expected = _stock_logprobs(stock, forked + sampled)
    recorded = sampled_logprobs(sampled, stock.device)
    errors["log-probs"] = (found - expected).abs().max().item()
    errors["gradients"] = _relative_error(gradients, _gradients(stock, expected))
    errors["sampler"] = (recorded - expected[-len(recorded) :]).abs().max().item()


def _compare_lora(engine: Executor, errors: dict[str, float]) -> None:
    """Add the default adapter to the engine's model, and compare its gradients with those of peft's own pass."""
    model = unwrap_model(add_adapter(engine.policy.model, lora_config(AdapterSettings())))
    for parameter in model.parameters():
        if parameter.requires_grad:  # half of them start at zero, and would hide the adapter
            torch.nn.init.normal_(parameter, std=0.05)
    policy, shares = probe(Policy(model, engine.backend.with_fast_paths(()), Head.of(model, VOCABULARY)))
    policy, episodes = policy.on(engine.backend), _forked_episodes()[1:3]
    scorer: Scorer = TreeScorer(TreeModel(policy)) if shares else PaddedScorer(policy)
    gradients = _gradients(model, scorer.score(episodes).logprobs)
    errors["LoRA"] = _relative_error(gradients, _gradients(model, _stock_logprobs(model, episodes)))


def _stock_logprobs(model: PreTrainedModel, episodes: Sequence[Episode]) -> Tensor:
    """The model's own forward pass on each episode alone."""
    parts = []
    for episode in episodes:
        logits = model(input_ids=torch.tensor([episode.context]), use_cache=False).logits[0, :, :VOCABULARY]
        parts.append(logits.log_softmax(-1)[[position - 1 for position in episode.loss_positions], episode.loss_tokens])
    return torch.cat(parts)


def _gradients(model: PreTrainedModel, logprobs: Tensor) -> Tensor:
    """Of a fixed random sum of the log-probs, for all trainable parameters in a row."""
    (logprobs @ torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))).backward()
    trained = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    gradients = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
    model.zero_grad()
    return gradients


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).item()


def check_families(families: Sequence[str]) -> Iterator[Result]:
    """In another process, which is replaced if a family kills it or hangs."""
    pool = ProcessPoolExecutor(1)
    for family in families:
        try:
            yield pool.submit(_check_in_worker, family).result()
        except BrokenProcessPool:
            yield Result(family, Outcome.CRASHED, f"its process died, or took over {SECONDS_ALLOWED} s")
            pool = ProcessPoolExecutor(1)
    pool.shutdown()


def _check_in_worker(family: str) -> Result:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    signal.alarm(SECONDS_ALLOWED)
    with redirect_stdout(None):  # some models print
        return check_family(family)


def markdown(results: Sequence[Result]) -> str:
    """One row for each path and reason, with its families and their largest errors."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: (list(Outcome).index(result.outcome), result.family)):
        groups[result.outcome, _general_reason(result)].append(result)
    counts = [f"{count} {kind}" for kind in Outcome if (count := sum(each.outcome is kind for each in results))]
    faulty = ", ".join(result.family for result in results if result.is_faulty) or "none"
    lines = [
        f"transformers {transformers.__version__} has {len(results)} families: {', '.join(counts)}.",
        f"Wrong by more than {TOLERANCE:g}, or failing after start-up: {faulty}.\n",
        "| Path | Why | Families | Log-probs | Gradients | Sampler | LoRA |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for (outcome, reason), members in groups.items():
        names = ", ".join(member.family for member in members)
        errors = (
            [member.errors[name] for member in members if name in member.errors]
            for name in ("log-probs", "gradients", "sampler", "LoRA")
        )
        largest = [f"{max(values):.0e}" if values else "" for values in errors]
        lines.append(f"| {' | '.join([outcome.capitalize(), reason, names, *largest])} |")
    return "\n".join(lines) + "\n"


def _general_reason(result: Result) -> str:
    """The reason without what is particular to the family, so that those with one cause share a row."""
    if result.outcome is Outcome.UNBUILT:
        return "The stock model does not run with the shrunk config"
    reason = re.sub(r"(?<=are off) by .*|(:|, so) .*", "", result.reason.replace("|", "/"))
    reason = re.sub(r"^this \S+ model", "it", reason).replace("it's", "its")
    return reason[:1].upper() + reason[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument(
        "--write", action="store_true", help="put the table of all families in docs/reference/models.md"
    )
    options = parser.parse_args()
    if unknown := [family for family in options.families if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        parser.error(f"transformers has no causal LM named {unknown[0]}")
    if options.write and options.families:
        parser.error("--write needs all families")

    results = []
    for result in check_families(options.families or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        print(result, flush=True)
        results.append(result)
    if options.write:
        introduction = PAGE.read_text(encoding="utf-8").partition(TABLES_HEADING)[0]
        PAGE.write_text(f"{introduction}{TABLES_HEADING}\n{markdown(results)}", encoding="utf-8")
    sys.exit(any(result.is_faulty for result in results))


if __name__ == "__main__":
    main()
