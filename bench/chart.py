"""Draws docs/speed.svg from the files in bench/results: `python -m bench.chart`."""

import matplotlib.pyplot as plt
import numpy as np

from bench.tables.results import FOLDER, Results
from bench.tables.training import step_sides

SERIES = {  # each label's machine, file, precision and colour
    "Zen 3 (AVX2), float32": ("zen3", "int8", "float32", "#a0aec0"),
    "Zen 3, int8": ("zen3", "int8", "int8", "#2b6cb0"),
    "Zen 5 (AVX-512), bfloat16, beside PyTorch's faster precision": (
        "zen5",
        "bfloat16",
        "bfloat16",
        "#dd6b20",
    ),
}


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for side, (label, (machine, name, precision, colour)) in enumerate(SERIES.items()):
        report = Results().read(machine, name)
        pairs = {step["workload"]: step_sides(step, precision) for step in report["results"]}
        speeds = [peer["ms"] / ours["ms"] for ours, peer in pairs.values()]
        bars = axes.bar(np.arange(len(speeds)) + 0.29 * (side - 1), speeds, 0.27, color=colour)
        bars.set_label(label)
        axes.bar_label(bars, fmt="%.1f×", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="PyTorch")
    axes.set_xticks(range(len(pairs)), pairs)
    title = "Training speed over PyTorch {torch}, on {threads} cores".format(**report["machine"])
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper right", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FOLDER.parents[1] / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
