"""What one request may ask, and how it is refused."""

BODY_BYTES, BODY_SECONDS = 1 << 20, 30
LARGE_BODY_BYTES, LARGE_BODY_SECONDS = 25 << 20, 120  # for other APIs' clients, and for a form with files
HELD_BYTES = 256 << 20  # of the bodies of all the requests under way
VALUES = 1 << 19  # in a body of JSON
CHARACTERS = 1 << 20  # in a text
FILES = 64  # in a request
REQUESTS = 128  # running or waiting
TEXTS = 2048  # in a request
DOCUMENTS = 10_000  # to be ranked, in a request
CHOICES = 128  # in a request: its prompts, times `n`
CHOICE_TOKENS = 1 << 18  # in a request with several choices: their number, times `max_tokens`
LOG_PROBABILITIES = 1 << 19  # in a response: its tokens, each with its alternatives
TOOLS, BIASES = 128, 4096
NEW_TOKENS = 4096  # for a text in /predict, and for a choice whose request sets no limit
WRITTEN = 1 << 16  # in one /predict: its texts, times their beams, times their new tokens
BEAMS = 16
STOPS, STOP_CHARACTERS = 4, 256
QUERY_CHARACTERS = 8 << 20  # a query's, times its documents; or some texts', times their labels
SHOWN_TOKENS, SHOWN_CHARACTERS = 1024, 20_000  # in an attention map


class RequestError(Exception):
    """It reaches the client in the shape of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
