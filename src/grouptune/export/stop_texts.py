"""Makes an exported model stop at the texts at which it stopped in training.

A generation config has `stop_strings`, but then `generate` raises unless it is also given the tokenizer. So a text that
is one token becomes an end token, and after any other a `sequence_bias` forces an end token.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from transformers import GenerationConfig

from grouptune.data.chat.chat_template import ASKING
from grouptune.data.chat.codec import Codec
from grouptune.export.usage import Usage
from grouptune.models.loading.pretrained import STOP_TEXT_IDS
from grouptune.models.loading.sources import STOP_TEXTS

FORCING_BIAS = 1e4
# A token may join a stop text's first or last characters with their neighbours. These are the usual neighbours.
BEFORE = ("a", "0", " ", "\n", "\n\n", *".,:;!?)]}>\"'*$%")
AFTER = ("", " ", "\n", "\n\n", *'.,:;<"')


def single_stop_tokens(codec: Codec, texts: Sequence[str]) -> list[int]:
    """Return the ids of the tokens whose text is exactly one of the stop texts.

    A longer token that contains one cannot be an end token, because servers leave an end token out of the answer.
    """
    encoded = (codec.encode_after("a", text) for text in texts)
    return [ids[0] for ids in encoded if len(ids) == 1 and ids[0] not in codec.stop_ids]


def write_stop_texts(folder: Path, codec: Codec, usage: Usage) -> None:
    """Edit a saved model's generation config so that a plain `generate` call stops at the run's stop texts."""
    if not (texts := [*usage.stop, *codec.stop_strings]):
        return
    config = GenerationConfig.from_pretrained(folder)
    setattr(config, STOP_TEXTS, list(usage.stop))
    setattr(config, STOP_TEXT_IDS, singles := single_stop_tokens(codec, texts))
    ends = config.eos_token_id = [*sorted(codec.stop_ids), *singles] or None
    # The bias also looks at the prompt's last tokens, and must not end an answer before it has begun.
    if usage.is_chat:
        ending = codec.template.attempt([ASKING], open_turn=True)
    else:
        ending = usage.prompt[-1]["content"].rpartition("}")[2] if usage.prompt else ""
    prompt = codec.encode_after("a", ending)
    texts = [text for text in texts if ending or text.strip()]  # a row's own text may well end in white space
    sequences = [
        ids
        for ids in sorted(set(_spellings(codec, texts)))
        if not any(start and prompt[-len(start) :] == start for start in (ids, ids[:-1]))
    ]
    if ends and sequences:
        config.sequence_bias = [[[*ids, ends[0]], FORCING_BIAS] for ids in sequences]
    config.save_pretrained(folder)


def _spellings(codec: Codec, texts: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """Yield short token sequences that contain a stop text: every such single token, and the usual longer ones."""
    vocabulary = codec.tokenizer.batch_decode([[token] for token in range(len(codec.tokenizer))]) if texts else []
    for text in texts:
        yield from ((token,) for token, own in enumerate(vocabulary) if text in own and token not in codec.stop_ids)
        for before, after in product(BEFORE, AFTER):
            ids = codec.encode_after("a", before + text + after)
            while text in codec.decode(ids[:-1]):
                ids = ids[:-1]
            while text in codec.decode(ids[1:]):
                ids = ids[1:]
            if text in codec.decode(ids):
                yield ids
