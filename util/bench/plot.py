"""Plots time against size from the JSON of `keel-bench --json sizes`: plot.py IN.json OUT.svg."""

import json
import math
import sys

import matplotlib.pyplot as plt


def plot(results_path: str, picture_path: str) -> None:
    with open(results_path, encoding="utf-8") as file:
        results = json.load(file)
    rows = results["rows"]
    # Text stays text, and the file is the same for the same figures.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "keel"})
    figure, axes = plt.subplots(figsize=(8, 5))
    for index, name in enumerate(results["contenders"]):
        times = [(row["figures"][index] or math.nan) / 1000 for row in rows]
        ours = "keel" in name
        axes.loglog([row["size"] for row in rows], times, "-" if ours else "--",
                    label=name, linewidth=2.2 if ours else 1.2)
    ticks = {8: "8 B", 128: "128 B", 2 << 10: "2 KiB", 32 << 10: "32 KiB", 512 << 10: "512 KiB",
             4 << 20: "4 MiB"}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    axes.set(xlabel="message size", ylabel="one-way time (µs)", title="Ping-pong; lower is better")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture_path, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    plot(sys.argv[1], sys.argv[2])
