"""Computes padded logits of evaluation rows, for a script's `compute_metrics` and for `predict`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer

from grouptune.core import interrupts
from grouptune.core.state import TrainerState
from grouptune.data.layouts.token_rows import IGNORED_LABEL
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Evaluation, Evaluator
from grouptune.models.lora.adapters import Model, leading_virtual_tokens
from grouptune.trl.configs.classes import Config
from grouptune.trl.rows.token_rows import PaddingCollator, TokenRow, as_columns


@dataclass
class Predictor:
    """Adds a script's own metrics to an evaluation, by running the stock model on padded batches on every worker."""

    inner: Evaluator
    rows: Sequence[TokenRow]
    model: Model
    collator: PaddingCollator
    args: Config
    compute_metrics: Callable[..., Mapping[str, Any]] | None
    preprocess_logits: Callable[..., Any] | None
    keeps_predictions: bool = False
    predictions: EvalPrediction | None = None  # of the last evaluation, if they are kept

    def evaluate(self, engine: TokenEngine, state: TrainerState, most: int | None = None) -> Evaluation:
        evaluation, compute = self.inner.evaluate(engine, state, most), self.compute_metrics
        metrics: Mapping[str, Any] = {}
        with engine.sampling():  # in which each worker has the whole model
            if compute and self.args.batch_eval_metrics:
                for batch, is_last in self._batches():
                    metrics = compute(EvalPrediction(**batch), compute_result=is_last)
            else:
                joined = self._joined()
                metrics = compute(joined) if compute else {}
                self.predictions = joined if self.keeps_predictions else None
        own = {name.removeprefix("eval_"): _plain(value) for name, value in metrics.items()}
        return replace(evaluation, metrics=evaluation.metrics | own)

    def _joined(self) -> EvalPrediction:
        containers: dict[str, EvalLoopContainer] = {}
        for batch, _ in self._batches():
            for name, values in batch.items():
                container = containers.setdefault(name, EvalLoopContainer(self.args.eval_do_concat_batches))
                container.add(values)
                container.to_cpu_and_numpy()
        return EvalPrediction(**{name: container.get_arrays() for name, container in containers.items()})

    @torch.no_grad()
    def _batches(self) -> Iterator[tuple[dict[str, Any], bool]]:
        """Yield the fields of an `EvalPrediction` for each padded batch, and whether that batch is the last."""
        size, wanted = self.args.per_device_eval_batch_size, self.args.include_for_metrics
        self.model.eval()
        for start in range(0, len(self.rows), size):
            interrupts.check()
            padded = self.collator([as_columns(row) for row in self.rows[start : start + size]])
            ids, labels, mask = (
                padded[key].to(self.model.device).long() for key in ("input_ids", "labels", "attention_mask")
            )
            output = self.model(input_ids=ids, attention_mask=mask, use_cache=False)
            logits = output.logits[:, leading_virtual_tokens(self.model) :].float()
            batch = {"predictions": self.preprocess_logits(logits, labels) if self.preprocess_logits else logits}
            batch |= {"label_ids": labels, **({"inputs": ids} if "inputs" in wanted else {})}
            if "loss" in wanted:
                loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], ignore_index=IGNORED_LABEL)
                batch["losses"] = loss.repeat(len(ids))
            yield batch, start + size >= len(self.rows)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
