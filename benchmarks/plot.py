"""Draws docs/images/speed.svg from the tables of docs/reference/benchmarks.md, the one record of the figures."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
AIMS = {"decode": 1.6, "prefill": 5, "batch": 5, "depth": 3}
TITLES = {"decode": "One stream", "prefill": "Prefill", "batch": "16 streams", "depth": "At a depth of 4,096"}
COLOURS = {"VNNI": "#b93d0b", "AVX2": "#2563a8"}
ROW = re.compile(r"^\|([^|]*)\| `(\w+)` \|.*\| ([\d.]+)x \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE)


def ratios(machine: str) -> dict[tuple[str, str], list[float]]:
    """The median and its range, by model and work."""
    section = (DOCS / "benchmarks.md").read_text().partition(f"### {machine}\n")[2].partition("\n### ")[0]
    found, model = {}, ""
    for name, work, *figures in ROW.findall(section):
        found[model := name.strip() or model, work] = list(map(float, figures))
    return found


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "warmslot", "font.size": 9}
    figure, panels = plt.subplots(1, len(AIMS), figsize=(11, 3.2), sharey=True, layout="constrained")
    tables = {machine: ratios(machine) for machine in COLOURS}
    models = sorted({model for table in tables.values() for model, _ in table}, key=lambda name: name.split()[::-1])
    for panel, (work, aim) in zip(panels, AIMS.items(), strict=True):
        for shift, (machine, table) in zip((0.2, -0.2), tables.items(), strict=True):
            middle, low, high = zip(*(table[model, work] for model in models), strict=True)
            errors = [[abs(a - b) for a, b in zip(middle, end, strict=True)] for end in (low, high)]
            places = [index + shift for index in range(len(models))]
            panel.barh(places, middle, 0.38, xerr=errors, color=COLOURS[machine], ecolor="#999", label=machine)
        panel.axvline(1, color="black", linewidth=1, label="llama-server")
        panel.axvline(aim, color="black", linewidth=1, linestyle=":", label="The aim for Q8_0")
        panel.set(title=TITLES[work], yticks=range(len(models)), yticklabels=models)
        panel.xaxis.set_major_formatter("{x:g}x")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
