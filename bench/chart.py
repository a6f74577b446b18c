"""Draws docs/speed.svg from the files in bench/results/zen5: `python -m bench.chart`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RESULTS = Path(__file__).parent / "results" / "zen5"
SERIES = {  # each file's label and colour
    "avx2": ("float32, AVX2", "#718096"),
    "float32": ("float32, AVX-512", "#2b6cb0"),
    "bfloat16": ("bfloat16, beside PyTorch's faster precision", "#dd6b20"),
}


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for side, (name, (label, colour)) in enumerate(SERIES.items()):
        report = json.loads((RESULTS / f"{name}.json").read_text())
        speeds = {
            each["workload"]: each["pytorch"]["ms"] / each["numbaformer"]["ms"] for each in report["results"]
        }
        bars = axes.bar(np.arange(len(speeds)) + 0.29 * (side - 1), speeds.values(), 0.27, color=colour)
        bars.set_label(label)
        axes.bar_label(bars, fmt="%.1f×", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="PyTorch")
    axes.set_xticks(range(len(speeds)), speeds)
    machine = report["machine"]
    axes.set_title(
        f"Training speed over PyTorch {machine['torch']}: {machine['cpu']}, {machine['threads']} threads",
        fontsize=10,
    )
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=4, loc="upper center", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS.parents[2] / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
