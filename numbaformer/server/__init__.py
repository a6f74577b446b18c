"""A model behind HTTP: OpenAI's API, `/predict` and `/v1/rerank`, and a page to try it on."""

from numbaformer.server.running import serve

__all__ = ["serve"]
