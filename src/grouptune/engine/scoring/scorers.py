"""Computes the log-probs of episodes' loss tokens, on the prefix tree or else in padded rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grouptune.backends.backend import Backend
from grouptune.core.episodes import Episode
from grouptune.models.patches.install import Patch, Stage, replacing
from grouptune.models.patches.layers import source_modules
from grouptune.models.policy import Policy
from grouptune.models.tree_model import TreeModel
from grouptune.tree.packing import cut_padded, cut_tree, pack_padded, pack_tree
from grouptune.tree.prefix_tree import PrefixTree, Run, new_positions

# In training, mamba-ssm's fused kernels read a layer's weights directly. If they return None, the layer's code runs.
WHOLE_LAYER_KERNELS = "mamba_inner_fn", "mamba2_split_conv1d_scan_combined"


@dataclass(frozen=True)
class Features:
    """The last layer's hidden states at the positions that predict the loss tokens of a micro-batch."""

    values: Tensor  # [rows, width]: the distinct positions that predict a loss token
    rows: Tensor  # [loss tokens of all episodes, in order]: the row of each
    computed: int  # how many tokens the forward pass had
    are_samplers: bool = False  # they come from the sampler's activations, so its log-probs are valid for them


@dataclass(frozen=True)
class TokenScores:
    """The log-probs of some episodes' loss tokens, concatenated in order, with any other values for each token."""

    logprobs: Tensor  # in fp32
    computed: int  # how many tokens the forward pass had
    are_samplers: bool = False  # the log-probs are copies of the sampler's, so they cannot check it
    entropies: Tensor | None = None  # these two only on request
    hits: Tensor | None = None  # whether the token is the likeliest
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # what a method's own `Reader` adds

    def split(self, lengths: Sequence[int]) -> list["TokenScores"]:
        """Split the scores by episode, and move them to the CPU. `lengths` are the numbers of loss tokens."""
        parts = {name: values.cpu().split(list(lengths)) for name, values in self._by_token().items()}
        return [self._with({name: own[n].clone() for name, own in parts.items()}) for n in range(len(lengths))]

    @staticmethod
    def joined(parts: Sequence["TokenScores"]) -> "TokenScores":
        """Concatenate the scores of several episodes into one object."""
        values = [part._by_token() for part in parts]
        return parts[0]._with({name: torch.cat([own[name] for own in values]) for name in values[0]})

    def _by_token(self) -> dict[str, Tensor]:
        return {name: values for name, values in vars(self).items() if isinstance(values, Tensor)} | dict(self.extras)

    def _with(self, by_token: Mapping[str, Tensor]) -> "TokenScores":
        own: dict[str, Any] = {name: values for name, values in by_token.items() if name not in self.extras}
        return replace(self, **own, extras={name: by_token[name] for name in self.extras})


# Scores one micro-batch. A method whose loss needs more of the head than log-probs has its own.
Reader = Callable[["Scorer", Sequence[Episode]], TokenScores]


class Scorer(ABC):
    """Cuts episodes into micro-batches, and runs the model on a micro-batch to get its log-probs."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def micro_batches(self, episodes: Sequence[Episode], budget: int, ample: int | None = None) -> list[list[int]]:
        """Cut episodes into lists of indices that each compute at most `budget` tokens, or hold one longer episode.

        A list may end early, at `ample` tokens, where that repeats little work.
        """

    @abstractmethod
    def micro_batches_of_groups(self, groups: Sequence[Sequence[Episode]], budget: int) -> list[list[int]]:
        """Cut groups of episodes into micro-batches of at most `budget` tokens, without splitting a group.

        Returns lists of the groups' indices.
        """

    @abstractmethod
    def features(self, episodes: Sequence[Episode]) -> Features:
        """Run the model, without its output head, on one micro-batch."""

    @abstractmethod
    def multiplicities(self, episodes: Sequence[Episode]) -> NDArray[np.int64]:
        """Count how many episodes share each position of a micro-batch's forward pass, leaving out any filler."""

    @property
    def reuses_sampling(self) -> bool:
        """Whether new episodes are cheaper to score on the worker that sampled them."""
        return False

    def one_step(self, weights_version: int) -> AbstractContextManager[None]:
        """Keep the sampler's activations in this block, so that scoring on the same weights can reuse them."""
        return nullcontext()

    def score(self, episodes: Sequence[Episode], temperature: float = 1.0, describe: bool = False) -> TokenScores:
        """Compute one micro-batch's log-probs. `describe` adds entropies, and whether each token is the likeliest."""
        return self.score_features(self.features(episodes), episodes, temperature, describe)

    def score_features(
        self, features: Features, episodes: Sequence[Episode], temperature: float = 1.0, describe: bool = False
    ) -> TokenScores:
        """Apply the output head to a micro-batch's hidden states, to get the log-probs of its loss tokens."""
        policy = self.policy
        head, backend, rows = policy.head, policy.backend, features.rows
        tokens = torch.tensor([token for episode in episodes for token in episode.loss_tokens], device=policy.device)
        known = sampled_logprobs(episodes, policy.device) if features.are_samplers else None
        logprobs = head.logprobs(backend, features.values, rows, tokens, temperature, known)
        if not describe:
            return TokenScores(logprobs, features.computed, features.are_samplers)
        entropies, likeliest = head.describe(backend, features.values, temperature)
        hits = likeliest[rows] == tokens
        return TokenScores(logprobs, features.computed, features.are_samplers, entropies[rows], hits)


class TreeScorer(Scorer):
    """A scorer that computes each distinct token of a micro-batch once, with no padding."""

    def __init__(self, model: TreeModel) -> None:
        super().__init__(model.policy)
        self._model = model

    def micro_batches(self, episodes: Sequence[Episode], budget: int, ample: int | None = None) -> list[list[int]]:
        return cut_tree(episodes, budget, ample)

    def micro_batches_of_groups(self, groups: Sequence[Sequence[Episode]], budget: int) -> list[list[int]]:
        parts: list[list[int]] = []
        tree = PrefixTree()
        for index in sorted(range(len(groups)), key=lambda index: groups[index][0].context):
            contexts = [episode.context for episode in groups[index]]
            if not parts or len(tree.add_all(contexts)) > budget:
                tree = PrefixTree().add_all(contexts)
                parts.append([])
            parts[-1].append(index)
        return parts

    @property
    def reuses_sampling(self) -> bool:
        return self._model.activations.is_used

    def one_step(self, weights_version: int) -> AbstractContextManager[None]:
        return self._model.activations.one_step(weights_version)

    def score(self, episodes: Sequence[Episode], temperature: float = 1.0, describe: bool = False) -> TokenScores:
        scores = super().score(episodes, temperature, describe)
        if not scores.are_samplers or not self._model.activations.take_check():
            return scores
        with torch.no_grad():  # with a graph of its own, this pass would set the run's peak memory
            recomputed = super().score(episodes, temperature).logprobs
        return replace(scores, logprobs=recomputed + (scores.logprobs - scores.logprobs.detach()), are_samplers=False)

    def features(self, episodes: Sequence[Episode]) -> Features:
        tree, device = pack_tree(episodes, self.policy.positions), self.policy.device
        runs, tokens = list(tree.runs.values()), tree.tokens
        if filler := [0] * (self.policy.backend.runtime.padded_size(len(tokens)) - len(tokens)):
            positions = self.policy.positions(filler, (), len(filler))
            runs, tokens = [*runs, Run(len(tokens) + np.arange(len(filler)), 0, positions)], tokens + filler
        # A pass without gradients is the reference's, an evaluation's or a check, and the cache is for none of them.
        replays = self._model.activations.replaying(tree.runs) if torch.is_grad_enabled() else []
        features = self._model.features(
            torch.tensor(tokens, device=device),
            torch.from_numpy(new_positions(runs)).to(device),
            self._model.plan(runs, from_cache=False),
            [image for episode in episodes for image in episode.images],
            patches=replays,
        )
        # The activations are always the present weights'. An episode's log-probs may be older, or come from outside.
        version = self._model.activations.weights_version
        are_samplers = bool(replays) and all(episode.weights_version == version for episode in episodes)
        return _predicting_features(self.policy.backend, features, tree.predictors, are_samplers)

    def multiplicities(self, episodes: Sequence[Episode]) -> NDArray[np.int64]:
        runs = pack_tree(episodes, lambda *_: None).runs
        return np.bincount(np.concatenate([runs[episode.context].path for episode in episodes]))


class PaddedScorer(Scorer):
    """A scorer for models that cannot share tokens: it runs the stock model on one padded row for each episode."""

    def micro_batches(self, episodes: Sequence[Episode], budget: int, ample: int | None = None) -> list[list[int]]:
        return cut_padded(episodes, budget)

    def micro_batches_of_groups(self, groups: Sequence[Sequence[Episode]], budget: int) -> list[list[int]]:
        longest = [max(group, key=lambda episode: episode.loss_positions[-1]) for group in groups]
        return cut_padded(longest, budget // max(map(len, groups), default=1))

    def features(self, episodes: Sequence[Episode]) -> Features:
        policy, batch = self.policy, pack_padded(episodes)
        tokens, mask = (torch.from_numpy(values).to(policy.device) for values in (batch.tokens, batch.mask))
        images = {episode.context: episode.images for episode in episodes}
        by_row = [images[context] for context in sorted(images)]
        # Real tokens never see padding on their right, and some models assume that masked padding is on the left.
        mask = mask if any(by_row) else torch.ones_like(mask)

        def read(part: tuple[slice, ...]) -> Tensor:
            inputs = policy.stock_inputs(tokens[part], by_row[part[0]][0]) | {"attention_mask": mask[part]}
            return policy.features(policy.model.base_model, inputs, self._calling_adapters)

        if policy.takes_batches and len(set(by_row)) == 1:  # a group's conversations may have seen different images
            features = read(np.s_[:, :])
        else:
            rows = [read(np.s_[row : row + 1, :length]) for row, length in enumerate(batch.mask.sum(1).tolist())]
            features = pad_sequence(rows, batch_first=True).flatten(0, 1)
        return _predicting_features(policy.backend, features, batch.predictors)

    @cached_property
    def _calling_adapters(self) -> list[Patch]:
        """The patches that turn off Mamba's fused kernels, which would bypass a LoRA adapter."""
        model = self.policy.model
        if not any(isinstance(module, LoraLayer) for module in model.modules()):
            return []
        places = ((source, name) for name in WHOLE_LAYER_KERNELS for source in source_modules(model, name))
        return [replacing(Stage.KERNELS, source, name, lambda *_, **__: None) for source, name in places]

    def multiplicities(self, episodes: Sequence[Episode]) -> NDArray[np.int64]:
        copies = Counter(episode.context for episode in episodes)
        by_row = np.array([copies[context] for context in sorted(copies)], dtype=np.int64)
        return (pack_padded(episodes).mask * by_row[:, None]).flatten()


def sampled_logprobs(episodes: Sequence[Episode], device: torch.device) -> Tensor:
    """Concatenate the log-probs that the sampler recorded for these episodes into one tensor."""
    return torch.tensor([logprob for episode in episodes for logprob in episode.logprobs], device=device)


def _predicting_features(
    backend: Backend, features: Tensor, predictors: NDArray[np.int64], are_samplers: bool = False
) -> Features:
    distinct, rows = np.unique(predictors, return_inverse=True)
    distinct = np.resize(distinct, backend.runtime.padded_size(len(distinct)))
    selected = features.index_select(0, torch.from_numpy(distinct).to(features.device))
    return Features(selected, torch.from_numpy(rows).to(features.device), len(features), are_samplers)
