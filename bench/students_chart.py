"""Draws docs/students.svg from bench/results: `python -m bench.students_chart`."""

from statistics import mean, median

import matplotlib.pyplot as plt

from bench.tables.results import FOLDER, Results, number
from bench.tables.students import STUDENTS_JOBS, STUDENTS_SIDES

STYLES = {  # each side's marker and colour
    "teacher": ("s", "#1a202c"),
    "student": ("o", "#2b6cb0"),
    "student-int8": ("o", "#90cdf4"),
    "setfit": ("D", "#805ad5"),
    "model2vec": ("^", "#dd6b20"),
    "tfidf": ("v", "#718096"),
    "tfidf-words": ("v", "#cbd5e0"),
}
JOBS = "banking77", "sst2", "sick"  # which have peers


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "students", "font.size": 9})
    figure, panels = plt.subplots(1, len(JOBS), figsize=(9, 3.4), layout="constrained")
    for axes, job in zip(panels, JOBS, strict=True):
        found = Results().latest("students", job)
        for side in filter(found.__contains__, STYLES):
            own, (marker, colour) = found[side], STYLES[side]
            point = median(own["texts_a_second"]), mean(own["scores"].values())
            axes.plot(*point, marker, color=colour, markersize=7, label=STUDENTS_SIDES[side])
            shift = 0, -13 if side in ("student", "tfidf-words") else 6
            size = f"{number(own['mb'])} MB"
            axes.annotate(size, point, shift, textcoords="offset points", ha="center", fontsize=7)
        axes.set(xscale="log", xlabel="Texts a second", title=STUDENTS_JOBS[job])
        axes.margins(0.15)
        axes.spines[["top", "right"]].set_visible(False)
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=len(STYLES), frameon=False, fontsize=8)
    figure.savefig(FOLDER.parents[1] / "docs" / "students.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
