"""Draws the ratios that `compare.py --json` recorded. Run it with the peers' Python."""

import argparse
import json
from pathlib import Path
from statistics import median

from compare import peers_among, ratios
from matplotlib import pyplot

COLORS = {"prefill": "#2a6f97", "decode": "#e09f3e", "serve": "#588157"}
BAR = 0.27


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    runs = [json.loads(line) for line in args.rounds.read_text().splitlines()]
    runs = [run for run in runs if peers_among(run["engines"])]
    formats = list(dict.fromkeys(run["engines"][0] for run in runs))
    figure, panels = pyplot.subplots(
        1, len(formats), figsize=(9, 3.2), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, ours in zip(panels[0], formats, strict=True):
        own = [run for run in runs if run["engines"][0] == ours]
        for shift, (workload, color) in enumerate(COLORS.items(), -1):
            found = [ratios(run["rounds"], workload, peers_among(run["engines"])) for run in own]
            middles = [median(each) for each in found]
            spans = [[median(e) - min(e) for e in found], [max(e) - median(e) for e in found]]
            places = [index + shift * BAR for index in range(len(own))]
            bars = panel.bar(places, middles, BAR, yerr=spans, color=color, label=workload)
            panel.bar_label(bars, fmt="%.1f", label_type="center", color="white")
        panel.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
        names = [run["model"].rpartition("/")[2].removesuffix("-Instruct") for run in own]
        panel.set_xticks(range(len(own)), names)
        panel.set_title(ours.replace(":", " "))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].set_ylabel("speed over the faster peer's")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
