"""States how much a client may ask of the server."""

import math
from dataclasses import dataclass

BODY_BYTES = 32 * 2**20
VALUES = 2**17  # in a request's JSON. Each costs far more than its few bytes
MESSAGES, CALLS_IN_MESSAGE = 4096, 1024
TOOLS, NAME_CHARACTERS = 128, 256
TEMPLATE_KWARGS = 32
CHOICES = 128  # `n`
TOP_LOGPROBS = 20
STOP_STRINGS, STOP_CHARACTERS = 16, 256
IMAGES, PIXELS = 64, 64 * 2**20  # in one request
CONTEXT = 2**17  # tokens, for a model that states no limit of its own


@dataclass(frozen=True)
class Capacity:
    """How much all clients together may have asked for at a time."""

    answers: float  # that wait or are being written
    body_bytes: float  # of the requests that are not yet answered


SERVING = Capacity(1024, 16 * BODY_BYTES)
# In training, `sampling.batch_size` bounds the clients, and a refusal would score an episode for the others' load.
UNBOUNDED = Capacity(math.inf, math.inf)
