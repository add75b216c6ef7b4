"""Print what watching costs, beside the unwatched run and the peers, as Markdown tables."""

import argparse
import importlib
import importlib.util
import tempfile
from pathlib import Path

import chart
import footprint
import interfaces
from harness import measure

#: By part, its module and the library that it needs.
WORKLOADS = {
    "numpy": ("numpy_workloads", "numpy"),
    "torch": ("torch_workloads", "torch"),
    "profile": ("torch_profile", "torch"),
}
PARTS = (*WORKLOADS, "interfaces")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--match", default="", help="only the workloads with this in their name")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, help="where to write a chart, as SVG")
    arguments = parser.parse_args()
    parts = arguments.only or PARTS

    results = []
    for part, (module, library) in WORKLOADS.items():
        if part not in parts or not importlib.util.find_spec(library):
            continue
        cases = [
            case for case in importlib.import_module(module).CASES if arguments.match in case.name
        ]
        tools = list(dict.fromkeys(tool for case in cases for tool in case.tools))
        print_head("Work", *tools)
        for case in cases:
            figures = measure(case, arguments.rounds)
            results.append((case.name, figures))
            print_row(case.name, *(figures.get(tool, "") for tool in tools))
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results))

    if "interfaces" in parts:
        print_head("Interface", "Cost")
        for row in footprint.rows():
            print_row(*row)
        with tempfile.TemporaryDirectory() as scratch:
            for row in interfaces.rows(Path(scratch), arguments.rounds):
                print_row(*row)


if __name__ == "__main__":
    main()
