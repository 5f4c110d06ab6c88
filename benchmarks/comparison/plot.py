"""Draws Warmslot's lead over the fastest peer, by model and workload."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.comparison.results import Results
from benchmarks.comparison.tables import TITLES, server_leads


def draw(results: Results, path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "warmslot", "font.size": 9}
    leads = server_leads(results)
    size = 11, 1.2 + 0.35 * len(leads)
    figure, panels = plt.subplots(1, len(TITLES), figsize=size, sharey=True, layout="constrained")
    for panel, (work, title) in zip(panels, TITLES.items(), strict=True):
        for place, found in enumerate(by_work.get(work) for by_work in leads.values()):
            if found:
                errors = [[found.ratio - found.low], [found.high - found.ratio]]
                panel.barh(place, found.ratio, 0.7, xerr=errors, color="#2563a8", ecolor="#999")
        panel.axvline(1, color="black", linewidth=1, label="The faster of llama.cpp and ik_llama.cpp")
        panel.set(title=title, yticks=range(len(leads)), yticklabels=list(leads))
        panel.xaxis.set_major_formatter("{x:g}x")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
