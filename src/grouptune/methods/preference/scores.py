"""Read the statistics that DPO and KTO log from the model's head, and arrange tokens' values by answer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grouptune.core.episodes import Episode
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.protocol import Batch
from grouptune.models.head import DESCRIBED_ROWS


def read_described(scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
    """Score episodes with the statistics that DPO and KTO log, such as each token's entropy.

    The extras are "mean_logit", and "log_collision", which is the log of the sum of the squared probabilities.
    """
    policy, features = scorer.policy, scorer.features(episodes)
    logprobs = scorer.score_features(features, episodes).logprobs
    # Allocated first, because small results between the large temporaries would fragment the heap.
    statistics = logprobs.new_empty(3, len(features.values))
    likeliest = features.rows.new_empty(len(features.values))
    with torch.no_grad():
        for start in range(0, len(features.values), DESCRIBED_ROWS):
            span = slice(start, start + DESCRIBED_ROWS)
            logits = policy.head.logits(policy.backend, features.values[span])
            likeliest[span], statistics[0, span] = logits.argmax(-1), logits.mean(-1)
            probabilities = (every := logits.log_softmax(-1)).exp()
            statistics[1, span] = -(probabilities * every.nan_to_num()).sum(-1)
            statistics[2, span] = probabilities.square().sum(-1).log()
    means, entropies, collisions = statistics[:, features.rows]
    tokens = torch.tensor([token for episode in episodes for token in episode.loss_tokens], device=policy.device)
    extras = {"mean_logit": means, "log_collision": collisions}
    hits = likeliest[features.rows] == tokens
    return TokenScores(logprobs, features.computed, entropies=entropies, hits=hits, extras=extras)


def answer_lengths(batch: Batch, part: MicroBatch) -> Tensor:
    """Return the number of trained tokens in each episode of a micro-batch."""
    return torch.tensor([len(batch.episodes[index].loss_positions) for index in part.members])


def by_answer(values: Tensor, lengths: Tensor) -> Tensor:
    """Arrange one value for each token into a row for each answer, padded with zeros.

    It is float64 on the CPU: the losses take small differences of long sums.
    """
    return pad_sequence(list(values.cpu().double().split(lengths.tolist())), batch_first=True)


def described_tokens(scores: TokenScores, is_chosen: Tensor) -> Record:
    """Return the entropies and mean logits that TRL logs. `is_chosen` marks the tokens of preferred answers."""
    assert scores.entropies is not None
    logits = scores.extras["mean_logit"].cpu()
    return {"entropy": scores.entropies, "logits/chosen": logits[is_chosen], "logits/rejected": logits[~is_chosen]}
