"""How a trainer saves its model, and pushes it to the Hub."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftModel

from grouptune.core.errors import TrainingError
from grouptune.data.chat.codec import Codec
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.unsharding import is_sharded
from grouptune.engine.parallel.workers import Workers
from grouptune.export.card import as_list, write_card
from grouptune.models.loading.pretrained import NO_VISION, ModelInfo, describe_model
from grouptune.models.lora.adapters import has_virtual_tokens
from grouptune.models.saving import save_model
from grouptune.models.vision.families import takes_images
from grouptune.training.run_context import running
from grouptune.trl.attributes import ScriptAttributes
from grouptune.trl.hub import Hub
from grouptune.trl.output import move_old_adapter_aside


class Saving(ScriptAttributes):
    _method: ClassVar[str]
    _workers: Workers
    _shards: bool
    _hub: Hub
    _engine: TokenEngine | None  # while the loop has the model
    _last_engine: TokenEngine | None  # of the last run: its fp32 masters and its KL reference

    @property
    def hub_model_id(self) -> str | None:
        return self._hub.model_id

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        self._save_to(folder := Path(output_dir or self.args.output_dir))
        if not self.args.push_to_hub or _internal_call:
            return
        if folder.resolve() != (run := Path(self.args.output_dir)).resolve():
            self._save_to(run)
        if self._workers.is_first:
            self.create_model_card()
            upload = partial(self._hub.upload, run, commit_message="Model save")
            self._hub.attempt("the model", upload, f"It is saved in {run}, and push_to_hub() tries again.")

    def _save(self, output_dir: str | None = None, state_dict: Mapping[str, Any] | None = None) -> None:
        """transformers' private method, which many scripts call with a copy of the weights."""
        self._save_to(folder := Path(output_dir or self.args.output_dir))
        if state_dict is not None and self._workers.is_first:
            save_model(folder, self.model, self._tokenizer, self._stop_ids, self._info.processor, state_dict)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        self._save_to(folder := Path(self.args.output_dir))
        if not self._workers.is_first:
            return None
        self.create_model_card(**card)
        options = {"commit_message": commit_message, "revision": revision or self.args.hub_revision}
        return self._hub.upload(folder, token, private, run_as_future=not blocking, **options)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        **more: Any,
    ) -> None:
        """`more` takes the arguments of transformers' method, such as `license`, `language` and `dataset_tags`."""
        folder = Path(self.args.output_dir)
        name = model_name or Path(self.args.hub_model_id or folder.absolute()).name
        facts: dict[str, Any] = {key: more.get(key) for key in ("license", "language")} | {
            "datasets": as_list(dataset_name or more.get("dataset_tags")) or None,
            "tags": [*as_list(self.model.model_tags), *as_list(tags)],
        }
        if self._workers.is_first:
            write_card(folder, name, self.model.config.name_or_path, [self._method], **facts)

    def init_hf_repo(self, token: str | None = None) -> None:
        if self._workers.is_first:
            self._hub.repository(token)

    @running()
    def _save_to(self, folder: Path) -> None:
        """Save the model on rank 0. A script may call this on that rank alone, unless the model is now in shards."""
        if self._shards and self._engine:
            self._workers.on_rank_zero(partial(move_old_adapter_aside, folder, self._adapter_base))
            self._engine.save(folder)
            return
        if not self._workers.is_first:
            return
        self._require_whole_model()
        move_old_adapter_aside(folder, self._adapter_base)
        trained = self._last_engine.weights.unrounded if self._last_engine and not self._shards else nullcontext
        with self._engine.weights.in_full_precision() if self._engine else trained():
            save_model(folder, self.model, self._tokenizer, self._stop_ids, self._info.processor)
        if self._adapter_base is None and not self._engine:
            self.model.name_or_path = str(folder.absolute())

    @property
    def _stop_ids(self) -> frozenset[int]:
        return Codec(self._tokenizer, self._info.stop_ids).stop_ids

    @property
    def _adapter_base(self) -> str | None:
        """The name or path of the adapter's base model, or None if there is no adapter."""
        return (
            (self.model.active_peft_config.base_model_name_or_path or "") if isinstance(self.model, PeftModel) else None
        )

    @property
    def _info(self) -> ModelInfo:
        processor = self.processing_class
        if not takes_images(self.model.config):
            processor = NO_VISION
        elif processor is self._tokenizer:
            processor = "processing_class is a tokenizer, and images need the model's processor"
        info = describe_model(self.model.config, self.model.generation_config, self._tokenizer, processor)
        if info.context_length and has_virtual_tokens(self.model):
            return replace(info, context_length=info.context_length - self.model.active_peft_config.num_virtual_tokens)
        return info

    def _require_whole_model(self) -> None:
        if self._shards and is_sharded(self.model):
            raise TrainingError("An error left the model in shards. Start the script again, and resume its checkpoint.")
