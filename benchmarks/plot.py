"""Draws docs/images/speed.svg from the tables of docs/reference/benchmarks.md, the one record of the figures."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {"decode": "One stream", "prefill": "Prefill", "batch": "16 streams", "depth": "At a depth of 4,096"}
COLOURS = {"AVX2": "#2563a8", "VNNI": "#b93d0b"}  # by the heading of each machine's table
ROW = re.compile(r"^\|([^|]*)\| `(\w+)` \|.*\| ([\d.]+)x \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE)


def ratios(machine: str) -> dict[tuple[str, str], list[float]]:
    """Returns the median ratio and its range, by model and work."""
    section = (DOCS / "reference/benchmarks.md").read_text().partition(f"### {machine}\n")[2].partition("\n### ")[0]
    found, model = {}, ""
    for name, work, *figures in ROW.findall(section):
        found[model := name.strip() or model, work] = list(map(float, figures))
    return found


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "warmslot", "font.size": 9}
    figure, panels = plt.subplots(1, len(TITLES), figsize=(11, 3.2), sharey=True, layout="constrained")
    tables = {machine: table for machine in COLOURS if (table := ratios(machine))}
    models = sorted({model for table in tables.values() for model, _ in table}, key=lambda name: name.split()[::-1])
    height = 0.8 / len(tables)
    for panel, (work, title) in zip(panels, TITLES.items(), strict=True):
        for rank, (machine, table) in enumerate(tables.items()):
            measured = [model for model in models if (model, work) in table]
            middle, low, high = zip(*(table[model, work] for model in measured), strict=True)
            errors = [[abs(a - b) for a, b in zip(middle, end, strict=True)] for end in (low, high)]
            places = [models.index(model) - 0.4 + (rank + 0.5) * height for model in measured]
            panel.barh(places, middle, 0.95 * height, xerr=errors, color=COLOURS[machine], ecolor="#999", label=machine)
        panel.axvline(1, color="black", linewidth=1, label="llama-server")
        panel.set(title=title, yticks=range(len(models)), yticklabels=models)
        panel.xaxis.set_major_formatter("{x:g}x")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
