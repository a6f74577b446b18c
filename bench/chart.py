"""Draws docs/speed.svg from the files in bench/results/zen5: `python -m bench.chart`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RESULTS = Path(__file__).parent / "results" / "zen5"
COLOURS = {"float32": "#2b6cb0", "bfloat16": "#dd6b20"}


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for side, (precision, colour) in enumerate(COLOURS.items()):
        report = json.loads((RESULTS / f"{precision}.json").read_text())
        speeds = {
            each["workload"]: each["pytorch"]["ms"] / each["numbaformer"]["ms"] for each in report["results"]
        }
        bars = axes.bar(np.arange(len(speeds)) + 0.38 * side - 0.19, speeds.values(), 0.36, color=colour)
        bars.set_label(precision + (", beside PyTorch's faster precision" if side else ""))
        axes.bar_label(bars, fmt="%.1f×")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="PyTorch")
    axes.set_xticks(range(len(speeds)), speeds)
    machine = report["machine"]
    axes.set_title(
        f"Training speed over PyTorch {machine['torch']}: {machine['cpu']}, {machine['threads']} threads",
        fontsize=10,
    )
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=3, loc="upper center", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS.parents[2] / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
