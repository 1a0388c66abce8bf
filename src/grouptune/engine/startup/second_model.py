"""A second model that only scores, such as a teacher or another reference. Each worker holds it whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from grouptune.backends.choice import choose_backend, choose_device
from grouptune.backends.protocol import FastPath
from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.engine.plan import EnginePlan
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores
from grouptune.engine.startup.assembly import Path, padded_path, tree_path, vision_for
from grouptune.engine.startup.probe import probe
from grouptune.engine.startup.verification import verified_backend
from grouptune.models.head import Head
from grouptune.models.loading.pretrained import ModelInfo, load_info, load_model
from grouptune.models.lora.adapters import is_quantised, unwrap_model
from grouptune.models.policy import Policy
from grouptune.models.settings import ModelSettings
from grouptune.models.vision.families import takes_images
from grouptune.models.weights import MasterWeights


def load_second_scorer(plan: EnginePlan) -> Scorer | None:
    """Load the plan's second model, if it has one, and put it through the same start-up checks as the policy."""
    if (model := plan.second_model) is None:
        return None
    settings = plan.model
    backend = choose_backend(choose_device(settings.device), settings.dtype)
    if isinstance(model, str):  # the revision and the quantisation describe the policy's own files
        other = {"name": model, "quantization": None, "revision": None}
        model = settings if model == settings.name else settings.model_copy(update=other)
    if isinstance(model, ModelSettings):
        model = load_model(model.name, model, backend.device, dtype=backend.dtype, revision=model.revision)
    network = unwrap_model(model).requires_grad_(False)
    if not is_quantised(network):
        network.to(backend.device)
    plain = backend.with_fast_paths(())
    vision = vision_for(plan, network, plain, 0) if takes_images(network.config) else None
    policy, shares = probe(Policy(network, plain, Head.of(network, plan.vocabulary), vision))
    path: Path = tree_path if shares else partial(padded_path, Batching.SINGLE)
    MasterWeights(network, backend.dtype)  # which casts it
    backend = backend.with_fast_paths(set(backend.fast_paths) - {FastPath.MERGING})
    backend = verified_backend(backend, lambda each: path(policy.on(each), None), plan.workers, samples=False)
    return path(policy.on(backend), None)[0]


def read_with(second: Scorer, read: Reader, _: Scorer, episodes: Sequence[Episode]) -> TokenScores:
    """Score one of the policy's micro-batches with the second model, which may need it cut up in another way."""
    scored: dict[int, TokenScores] = {}
    for members in second.micro_batches(episodes, len(episodes) * max(len(item.context) for item in episodes)):
        part = [episodes[index] for index in members]
        scored |= zip(members, read(second, part).split([len(item.loss_positions) for item in part]), strict=True)
    return TokenScores.joined([scored[index] for index in range(len(episodes))])


def require_same_tokens(role: str, model: Any, policy: ModelSettings, info: ModelInfo, has_images: bool) -> None:
    """Raise InputError if a teacher or a reference would read the policy's token ids as other text.

    `model` is loaded or named, and no weights are fetched. `role` is what the message calls it.
    """
    if model is None or model == policy.name:
        return
    own = info.tokenizer.get_vocab()
    name, trusted = model if isinstance(model, str) else model.config.name_or_path, policy.trust_remote_code
    other = load_info(name, trusted=trusted) if isinstance(model, str) else _info_if_found(name, trusted)
    if other is None:
        if (size := model.config.get_text_config().vocab_size) != info.embedded:
            raise InputError(f"the {role} {name} has another vocabulary than {policy.name}: {size:,} ids")
        return
    theirs = other.tokenizer.get_vocab()
    if not isinstance(model, str) and model.config.get_text_config().vocab_size > max(own.values()):
        # A script may have added tokens, and rows for them, since the model was loaded.
        theirs = {token: number for token, number in own.items() if number >= len(theirs)} | theirs
    if differing := own.items() ^ theirs.items():
        token = min(differing, key=lambda item: (item[1], item[0]))[0]
        raise InputError(
            f"the {role} {name} has another vocabulary than {policy.name}: {len(theirs):,} tokens against "
            f"{len(own):,}, and {token!r} has the id {theirs.get(token)} against {own.get(token)}. "
            "Take a model with the same tokenizer"
        )
    if has_images and (other.family, other.placeholders) != (info.family, info.placeholders):
        raise InputError(f"the {role} {name} is a {other.family} model, and cannot read images made for {info.family}")


def _info_if_found(name: str, trusted: bool) -> ModelInfo | None:
    """Return the tokenizer and config saved under a loaded model's name, or None if there are none."""
    try:
        return load_info(name, trusted=trusted) if name else None
    except InputError:
        return None
