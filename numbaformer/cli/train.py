"""`numbaformer train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from numbaformer.cli.options import Columns, Device, Encoding, Header, Precision, Threads, option, switch


class ValidCommand(TyperCommand):
    """Reads `--valid a b` as `--valid a --valid b`: the parser gives an option a fixed count of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            follows_a_value = spread[-2:-1] == ["--valid"] or (spread and spread[-1].startswith("--valid="))
            spread += ["--valid", word] if follows_a_value and not word.startswith("-") else [word]
        return super().parse_args(ctx, spread)


def train(
    task: Annotated[str, typer.Argument(metavar="TASK", help="translate, classify, tag, lm or mlm.")],
    out: Annotated[Path, option("DIR", "The folder for the model. It must not hold one already.")],
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="A table; or two line-aligned files, CoNLL or plain text. [default: --config's]",
        ),
    ] = None,
    valid: Annotated[list[Path] | None, option("FILE...", "Validation data. [default: 5% held out]")] = None,
    from_: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="MODEL",
            help="Fine-tune this folder or Hugging Face model. [default: none]",
            show_default=False,
        ),
    ] = None,
    freeze: Annotated[
        int | None, option("N", "Keep the embeddings and the lowest N layers as they are. [default: none]")
    ] = None,
    preset: Annotated[
        str | None,
        option("NAME", "tiny, small or base; or a recurrent baseline, lstm or rnn. [default: tiny]"),
    ] = None,
    epochs: Annotated[
        int | None, option("N", "Stop after N passes over the data. [default: no limit]")
    ] = None,
    steps: Annotated[int | None, option("N", "Stop after N updates. [default: no limit]")] = None,
    minutes: Annotated[
        float | None, option("M", "Stop after M minutes of training. [default: no limit]")
    ] = None,
    patience: Annotated[
        int | None, option("N", "Stop after N validations with no gain. [default: 5 if there is no budget]")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, or start it.")] = False,
    save_every: Annotated[
        int | None, option("STEPS", "Checkpoint this often, besides at validations. [default: only then]")
    ] = None,
    config: Annotated[
        Path | None, option("TOML", "Read options from a file, such as a run.toml. [default: none]")
    ] = None,
    tokenizer: Annotated[
        str | None,
        option("bpe|characters|FILE", "Learn a vocabulary, or read a tokenizer.json. [default: bpe]"),
    ] = None,
    vocab_size: Annotated[
        int | None, option("N", "The most tokens that a learned vocabulary has. [default: from the data]")
    ] = None,
    max_length: Annotated[
        int | None, option("N", "The most tokens that the model reads at once. [default: the preset's]")
    ] = None,
    width: Annotated[int | None, option("N", "Features a token. [default: the preset's]")] = None,
    heads: Annotated[
        int | None, option("N", "Attention heads; they must divide the width. [default: the preset's]")
    ] = None,
    ffn_width: Annotated[
        int | None, option("N", "Features inside a feed-forward layer. [default: the preset's]")
    ] = None,
    layers: Annotated[int | None, option("N", "Blocks in each stack. [default: the preset's]")] = None,
    norm: Annotated[str | None, option("post|pre", "Where the norm stands. [default: the preset's]")] = None,
    activation: Annotated[
        str | None, option("NAME", "relu, gelu, gelu_tanh or swiglu. [default: the preset's]")
    ] = None,
    positions: Annotated[
        str | None, option("NAME", "sinusoidal, learned or rotary. [default: the preset's]")
    ] = None,
    rms_norm: Annotated[
        bool | None, switch("--rms-norm/--layer-norm", "Which norm. [default: LayerNorm]")
    ] = None,
    dropout: Annotated[float | None, option("X", "The dropout rate. [default: from the data]")] = None,
    lr: Annotated[float | None, option("X", "The peak learning rate. [default: from the data]")] = None,
    warmup: Annotated[
        int | None, option("STEPS", "How long the rate takes to reach its peak. [default: from the data]")
    ] = None,
    batch_tokens: Annotated[
        int | None, option("N", "Tokens a batch; of a translation, the target's. [default: from the data]")
    ] = None,
    batch_size: Annotated[
        int | None, option("N", "Examples a batch, instead of --batch-tokens. [default: none]")
    ] = None,
    accumulate: Annotated[int | None, option("N", "Batches an update. [default: 1]")] = None,
    label_smoothing: Annotated[
        float | None, option("X", "Label smoothing. [default: 0.1 for translate, else 0]")
    ] = None,
    balance: Annotated[
        bool | None, switch("--balance/--no-balance", "In classify, weight rare labels up. [default: off]")
    ] = None,
    weight_decay: Annotated[float | None, option("X", "AdamW's weight decay. [default: 0.01]")] = None,
    clip_norm: Annotated[float | None, option("X", "The largest gradient norm. [default: 1]")] = None,
    seed: Annotated[int | None, option("N", "Fixes the weights, the order and dropout. [default: 0]")] = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    profile: Annotated[
        bool | None, switch("--profile/--no-profile", "At the end, show each op's time. [default: off]")
    ] = None,
    columns: Columns = None,
    header: Header = None,
    encoding: Encoding = None,
    exact_labels: Annotated[
        bool | None,
        switch(
            "--exact-labels/--no-exact-labels",
            "Take labels just as they are spelled, or merge those such as Pos and pos. [default: ask if in "
            "doubt]",
        ),
    ] = None,
) -> None:
    """Train a model on your files.

    The run's run.toml records what was chosen from the preset and the data.
    """
    keywords: dict[str, Any] = {**locals(), "data": data or None, "valid": valid or None}
    from numbaformer import pipeline
    from numbaformer.training.distributed.ranks import join

    ranks = join()
    try:
        pipeline.train(**keywords)
    except Exception:
        if ranks.rank:  # every rank has the error, and rank 0 prints it
            raise typer.Exit(1) from None
        raise
