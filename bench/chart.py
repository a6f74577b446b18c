"""Draws docs/speed.svg from the files in bench/results: `python -m bench.chart`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RESULTS = Path(__file__).parent / "results"
SERIES = {  # each file's label and colour
    "zen3/float32": ("Zen 3 (AVX2), float32", "#718096"),
    "zen5/float32": ("Zen 5 (AVX-512), float32", "#2b6cb0"),
    "zen5/bfloat16": ("Zen 5, bfloat16, beside PyTorch's faster precision", "#dd6b20"),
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
    title = f"Training speed over PyTorch {machine['torch']}, on {machine['threads']} threads"
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper right", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS.parents[1] / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
