"""Turns a file of results into Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from benchmarks.comparison.peers import IK, LLAMA_CPP
from benchmarks.comparison.results import OURS, Lead, Rates, Results, fastest, lead

TITLES = {"decode": "One stream", "prefill": "Prefill", "batch": "16 streams", "depth": "At a depth of 2,048"}
TYPES = [
    *("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "IQ4_NL", "IQ4_XS", "NVFP4", "MXFP4"),
    *("Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
]


def server_leads(results: Results) -> dict[str, dict[str, Lead]]:
    """Returns our lead by model and workload."""
    leads: dict[str, dict[str, Lead]] = {}
    for work in TITLES:
        for model, entry in results.get(work, {}).items():
            if found := lead(entry["figures"]):
                leads.setdefault(model, {})[work] = found
    return leads


def summary_table(results: Results) -> str:
    rows = (
        [model, *(f"{leads[work].ratio:.2f}x" if work in leads else "" for work in TITLES)]
        for model, leads in server_leads(results).items()
    )
    return _table(["Model", *TITLES.values()], "lrrrr", rows)


def server_table(results: Results) -> str:
    rows = []
    for model, leads in server_leads(results).items():
        for at, (work, found) in enumerate(leads.items()):
            rates, (peer, _, flags) = results[work][model]["figures"], found.peer.partition(" ")
            speeds = [_speed(rates, label) for label in (OURS, fastest(rates, LLAMA_CPP), fastest(rates, IK))]
            rows.append(["" if at else model, f"`{work}`", *speeds, str(found), f"{peer} `{flags}`"])
    return _table(["Model", "Work", OURS, LLAMA_CPP, IK, "Ratio", "Fastest peer"], "llrrrrl", rows)


def type_table(results: Results) -> str:
    speeds, precisions = results.get("type_speed", {}), results.get("type_precision", {})
    rows, notes = [], []
    for name in [name for name in TYPES if name in speeds or name in precisions]:
        speed = _speed_cells(speeds[name]["figures"]) if name in speeds else [""] * 5
        rows.append(
            [name, *speed, *(_precision_cells(precisions[name]["figures"]) if name in precisions else [""] * 3)]
        )
        notes += _failure_notes(name, speeds[name]["figures"]) if name in speeds else []
    titles = ["Type", "Memory", "Decode", "Ratio", "Prefill", "Ratio", "KL x 1,000", "Ratio", "Weights in the type"]
    return "\n\n".join([_table(titles, "l" + "r" * 8, rows), *([" ".join(notes)] if notes else [])])


def setups(results: Results) -> list[str]:
    return sorted({entry["setup"] for section in results.values() for entry in section.values()})


def _speed_cells(figures: dict[str, Any]) -> list[str]:
    cells = [f"{figures['memory_bytes'] / figures['file_bytes']:.3f}x"]
    for work in ("decode", "prefill"):
        found = lead(figures[work])
        cells += [_speed(figures[work], OURS), f"{found.ratio:.2f}x" if found else "no peer"]
    return cells


def _precision_cells(figures: dict[str, float]) -> list[str]:
    return [f"{1e3 * figures[OURS]:,.2f}", f"{figures[OURS] / figures[LLAMA_CPP]:.2f}x", f"{figures['share']:.0%}"]


def _failure_notes(name: str, figures: dict[str, Any]) -> list[str]:
    notes = []
    for label in figures["failures"]:
        peer, _, flags = label.partition(" ")
        notes.append(f"{peer} does not run {name}" + (f" with `{flags}`." if fastest(figures["decode"], peer) else "."))
    return list(dict.fromkeys(notes))


def _speed(rates: Rates, label: str | None) -> str:
    if not label:
        return ""
    rate = median(rates[label])
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def _table(titles: Sequence[str], alignments: str, rows: Iterable[Sequence[str]]) -> str:
    rule = "|".join("---:" if alignment == "r" else "---" for alignment in alignments)
    title, *lines = (f"| {' | '.join(cells)} |" for cells in (titles, *rows))
    return "\n".join([title, f"|{rule}|", *lines])
