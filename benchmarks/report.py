"""Prints the Markdown tables for the results of `benchmarks.compare` and `benchmarks.weight_types`."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.comparison.results import Results, read_results
from benchmarks.comparison.tables import server_leads, server_table, setups, summary_table, type_table
from warmslot.bench.endpoint import BenchError

ROOT = Path(__file__).parents[1]
PAGE, PLOT = ROOT / "docs/reference/benchmarks.md", ROOT / "docs/images/speed.svg"


def with_block(page: str, name: str, text: str) -> str:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`."""
    replaced, count = re.subn(rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", lambda m: f"{m[1]}\n\n{text}\n\n{m[2]}", page)
    if count != 1:
        raise BenchError(f"the page has {count} places for the block {name!r}, and needs one")
    return replaced


def _blocks(results: Results) -> dict[str, str]:
    blocks = {}
    if server_leads(results):
        blocks["servers"] = server_table(results)
    if results.keys() & {"type_speed", "type_precision"}:
        blocks["types"] = type_table(results)
    return blocks


def _write_docs(results: Results) -> None:
    page = PAGE.read_text(encoding="utf-8")
    for name, text in _blocks(results).items():
        page = with_block(page, name, text)
    if server_leads(results):
        from benchmarks.comparison.plot import draw  # matplotlib is an extra

        draw(results, PLOT)
    PAGE.write_text(page, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="their JSON file")
    parser.add_argument("--docs", action="store_true", help=f"also rewrite the tables of {PAGE.name} and its plot")
    options = parser.parse_args()
    try:
        if not (results := read_results(options.results)):
            raise BenchError(f"there are no results in {options.results}")
        print(summary_table(results), *_blocks(results).values(), "\n".join(setups(results)), sep="\n\n")
        if len(setups(results)) > 1:
            print("warning: the figures are not all of one build and machine", file=sys.stderr)
        if options.docs:
            _write_docs(results)
    except (BenchError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
