"""Runs the vision tower once for each image in a step, for sampling and all micro-batches together."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, ProcessorMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from grouptune.backends.backend import Backend
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.core.episodes import Image
from grouptune.models.patches.install import Stage, patched, wrapping
from grouptune.models.patches.layers import kernel_patches
from grouptune.models.vision.attention import tower_attention_patches
from grouptune.models.vision.families import tower_modules, tower_parameters
from grouptune.models.vision.feature_cache import FeatureCache

# In these families the connector reads only the last hidden state of `vision_model`, so a frozen one can be cached.
SEPARATE_ENCODER = ("idefics3", "smolvlm")


@dataclass(frozen=True)
class _Output:
    features: Tensor  # a leaf, on which the micro-batches' gradients add up
    graph: Tensor | None = None  # the same values, joined to a trained tower
    held: int = 0  # the bytes of activations in that graph


class Tower:
    """Encodes each image once in a training step, and passes its summed gradient back through the vision tower.

    A frozen tower or encoder keeps up to `cache_bytes` of its outputs on disk. A trained one keeps up to `graph_bytes`
    of activations, and runs again for the gradients of further images.
    """

    def __init__(
        self, model: PreTrainedModel, processor: ProcessorMixin, backend: Backend, cache_bytes: float, graph_bytes: int
    ) -> None:
        self._model, self._processor, self._backend = model, processor, backend
        self._cache_bytes, self._graph_bytes = cache_bytes, graph_bytes
        self._parameters = tower_parameters(model)
        self._is_trained = any(parameter.requires_grad for parameter in self._parameters)
        self._frozen_encoder = None  # set if the encoder is frozen and the connector is trained
        if self._is_trained and model.config.model_type in SEPARATE_ENCODER:
            encoder = model.base_model.vision_model
            self._frozen_encoder = None if any(value.requires_grad for value in encoder.parameters()) else encoder
        self._outputs: dict[tuple[int, bool], _Output] | None = None  # for one step, by image and `_is_reference`
        self._is_reference = False
        self._patches = [patch for part in tower_modules(model).values() for patch in kernel_patches(part, backend)]
        self._patches += tower_attention_patches(model, backend)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Reuse each image's features inside this block, during which the weights must not change."""
        self._outputs = {}
        try:
            yield
        finally:
            self._outputs = None

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        self._is_reference = self._is_trained  # a frozen tower gives the reference the same features
        try:
            yield
        finally:
            self._is_reference = False

    def features(self, image: Image) -> Tensor:
        """Return an image's features as [levels, tokens, width], encoding it unless this step already has.

        Level 0 replaces the embeddings. Qwen3-VL has further levels, which it adds to its first layers.
        """
        if self._outputs is None:
            return self._without_gradient(image)
        if (key := (image.token, self._is_reference)) not in self._outputs:
            with torch.inference_mode(False):  # the sampler calls this first, but the update needs gradients
                learns = self._is_trained and not self._is_reference
                self._outputs[key] = self._with_graph(image) if learns else _Output(self._without_gradient(image))
        return self._outputs[key].features

    def finish(self, images: Iterable[Image]) -> None:
        """Run the vision tower's backward pass on these images' summed gradients, and free their features."""
        assert self._outputs is not None
        for image in images:
            self._outputs.pop((image.token, True), None)
            output = self._outputs.pop((image.token, False), None)
            if output and output.graph is not None and output.features.grad is not None:
                output.graph.backward(output.features.grad.to(output.graph.dtype))

    def forget(self) -> None:
        """Discard the image features of the current step, and the gradients that they have gathered."""
        self._outputs = None if self._outputs is None else {}

    @torch.no_grad()
    def _without_gradient(self, image: Image) -> Tensor:
        if self._is_trained:
            return self._encode(image)
        return self._cached(image, tower_modules(self._model).values(), partial(self._encode, image))

    def _cached(self, image: Image, frozen: Iterable[nn.Module], compute: Callable[[], Tensor]) -> Tensor:
        """Return an image's features from the disk cache, or compute them with the frozen modules and store them."""
        if (features := self._cache.get(image.digest)) is None:
            for module in frozen:
                module.eval()  # what is kept must not depend on dropout
            features = compute()
            if image.can_recur:  # an image that is seen once would only evict useful ones
                self._cache.put(image.digest, features)
        return features.to(self._model.device)

    def _cached_encoder(self, image: Image, forward: Callable[..., Any], **inputs: Any) -> BaseModelOutputWithPooling:
        assert self._frozen_encoder is not None
        states: Any = self._cached(image, [self._frozen_encoder], lambda: forward(**inputs).last_hidden_state)
        return BaseModelOutputWithPooling(last_hidden_state=states)

    @torch.enable_grad()
    def _with_graph(self, image: Image) -> _Output:
        assert self._outputs is not None
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        if sum(output.held for output in self._outputs.values()) < self._graph_bytes:
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                graph = self._encode(image)
        else:  # the parameter tells it which device's random state to restore
            graph = checkpoint(lambda _: self._encode(image), self._parameters[0], use_reentrant=False)
        weights = {each.untyped_storage().data_ptr() for each in self._parameters if not isinstance(each, Int8Weight)}
        held = sum(size for address, size in saved.items() if address not in weights)
        return _Output(graph.detach().float().requires_grad_(), graph, held)

    def _encode(self, image: Image) -> Tensor:
        inputs = self._processor.image_processor([[image.load()]], return_tensors="pt").to(self._model.device)
        encoder, wrap = self._frozen_encoder, partial(self._cached_encoder, image)
        with patched(self._patches, [wrapping(Stage.ACTIVATION_CACHE, encoder, "forward", wrap)] if encoder else []):
            output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(level)).view(image.length, -1) for level in levels])

    @cached_property
    def _cache(self) -> FeatureCache:
        """The disk cache for this tower's weights and settings, made at first use when the dtype is final."""
        settings = self._processor.image_processor.to_json_string(), type(self._processor.image_processor)
        digest = hashlib.sha256(repr((settings, self._model.config.model_type, self._backend.name)).encode())
        shape = self._model.config.vision_config.to_dict()
        digest.update(
            repr(sorted(item for item in shape.items() if "dtype" not in item[0] and item[0][0] != "_")).encode()
        )
        for parameter in self._frozen_encoder.parameters() if self._frozen_encoder else self._parameters:
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return FeatureCache(digest.hexdigest(), self._cache_bytes)
