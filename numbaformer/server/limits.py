"""What one request may ask, and how it is refused."""

BODY_BYTES = 1 << 20
BODY_SECONDS = 30
UPLOAD_BYTES, UPLOAD_SECONDS = 25 << 20, 120  # in place of those, for a form with files
HELD_UPLOAD_BYTES = 256 << 20  # of all the requests under way
FILES = 64  # in a request
REQUESTS = 128  # running or waiting
TEXTS = 2048  # in a request
PROMPTS = 16  # to be continued, in a request
NEW_TOKENS = 4096  # for a text
WRITTEN = 1 << 16  # in one /predict: its texts, times their beams, times their new tokens
BEAMS = 16
STOPS, STOP_CHARACTERS = 4, 256
QUERY_CHARACTERS = 8 * BODY_BYTES  # a query's, times its documents; or some texts', times their labels
SHOWN_TOKENS, SHOWN_CHARACTERS = 512, 20_000  # in an attention map


class RequestError(Exception):
    """It reaches the client in the shape of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
