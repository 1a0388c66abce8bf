"""States how much a client may ask of the server."""

BODY_BYTES = 32 * 2**20
BYTES_IN_HAND = 16 * BODY_BYTES  # in the bodies of all requests that are not yet answered
OPEN_ANSWERS = 1024  # that wait or are being written, for all clients together
VALUES = 2**17  # in a request's JSON. Each costs far more than its few bytes
MESSAGES, CALLS_IN_MESSAGE = 4096, 1024
TOOLS, NAME_CHARACTERS = 128, 256
TEMPLATE_KWARGS = 32
CHOICES = 128  # `n`
TOP_LOGPROBS = 20
STOP_STRINGS, STOP_CHARACTERS = 16, 256
IMAGES, PIXELS = 64, 64 * 2**20  # in one request
CONTEXT = 2**17  # tokens, for a model that states no limit of its own
