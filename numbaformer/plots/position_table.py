"""The position encoding as a heat map, with some of its features as curves."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from numbaformer import nn
from numbaformer.errors import InputError
from numbaformer.nn.embedding import sinusoids
from numbaformer.pipeline import Pipeline
from numbaformer.plots.choices import Choice, check_count, chosen
from numbaformer.plots.picture import Picture

MOST_POSITIONS, MOST_FEATURES, MOST_CURVES = 2048, 2048, 10


def positions(
    pipe: Pipeline | None = None,
    *,
    length: int | None = None,
    width: int | None = None,
    features: Choice | None = None,
) -> Figure:
    """The first `length` rows of a model's table, or else of the 2017 paper's at this `width`.

    `features` are those drawn as curves. They count from 0, as in the formula.
    """
    config = pipe.model.config if pipe else None
    most = min(config.max_length, MOST_POSITIONS) if config else MOST_POSITIONS
    length = min(100, most) if length is None else length
    check_count(length, "length", most)
    if pipe is None or config is None:
        check_count(width := 128 if width is None else width, "width", MOST_FEATURES)
        title, table = "Sinusoidal positions", np.asarray(sinusoids(length, width), np.float32)
    elif width is not None:
        raise InputError(f"give a model or a width, not both: this model's is {config.width}")
    elif config.positions == "none":
        raise InputError(
            "a recurrent model has no position encoding, since it reads in order. "
            "With no model, `plot positions` draws the Transformer's"
        )
    elif config.positions == "relative":
        raise InputError("T5 has no table of positions: a bias by distance shows in `plot attention`")
    elif config.positions == "rotary":
        title = "Rotary positions: the cosines of a head's angles, and then their sines"
        table = nn.rotations(length, config.head_size, config.rotary_base).numpy()
    else:
        title = f"{config.positions.capitalize()} positions"
        table = vars(pipe.model)["embedding"].positions.numpy()[:length]

    count = table.shape[1]
    usual = sorted({count // 16 * 2, min(count // 16 * 2 + 1, count - 1), count // 8 * 2, count // 4 * 2})
    if config and config.positions == "learned":  # most of whose features hardly vary
        usual = sorted(np.argsort(-table.std(0))[:4].tolist())
    curves = chosen(usual if features is None else features, range(count), "feature")
    if len(curves) > MOST_CURVES:
        raise InputError(
            f"{len(curves)} curves are too many to tell apart: choose up to {MOST_CURVES} features"
        )

    figure = Picture((9, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    reach = float(np.quantile(abs(table), 0.995)) or 1.0  # a learned table has a few huge values
    image = above.imshow(table.T, "RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    above.set(title=title, ylabel="feature")
    figure.colorbar(image, cax=above.inset_axes((1.02, 0, 0.025, 1)), label="value")
    for feature in curves:
        below.plot(table[:, feature], label=f"feature {feature}")
    below.set(xlabel="position", ylabel="value")
    below.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for axis in (below.xaxis, above.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure
