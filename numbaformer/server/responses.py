"""What each path gives, for `/openapi.json`. The handlers write the JSON themselves, which is quicker."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from numbaformer.notices import Code


class Closed(BaseModel):
    """An object with no other fields. A field that has a default may be absent."""

    model_config = ConfigDict(extra="forbid")


class ErrorDetails(Closed):
    message: str
    type: str
    param: str | None = Field(description="The field of the request that is at fault.")
    code: str | None


class Error(Closed):
    error: ErrorDetails


class Notice(Closed):
    code: Code
    message: str


class Noticed(Closed):
    notices: list[Notice] = Field([], description="What befell a text, if anything did.")


class Health(Closed):
    status: Literal["ok"]
    cache_rows: int = 0
    waiting: int = 0


class Model(BaseModel):
    """Its further fields tell the page what to show."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    task: str
    max_length: int


class Models(Closed):
    object: Literal["list"]
    data: list[Model]


class Prediction(BaseModel):
    """Its further fields are the task's, such as `confidence`."""

    prediction: Any
    notices: list[Notice] = []


class Predictions(Closed):
    results: list[Prediction]


class InputUsage(Closed):
    prompt_tokens: int
    total_tokens: int


class Embedding(Noticed):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="A text is little-endian float32, in base64.")


class EmbeddingList(Noticed):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: InputUsage


class RankedText(Closed):
    text: str


class Ranked(Noticed):
    index: int
    relevance_score: float = Field(ge=0, le=1)
    raw_score: float = Field(description="The model's own number, such as a logit or a cosine.")
    document: RankedText | None = None


class Ranking(Noticed):
    id: str
    model: str
    results: list[Ranked]


class Transcript(BaseModel):
    """With `verbose_json` it also has `language`, `duration` and `segments`."""

    text: str
    notices: list[Notice] = []
