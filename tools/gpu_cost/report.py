"""Lays the figures out as Markdown tables, whose columns line up in a terminal too."""

from collections.abc import Callable

from tools.gpu_cost.figures import Figures, Measure, Results


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}".rstrip("0").rstrip(".")


def table(results: Results, subject: str, shows: Callable[[str, Figures], bool]) -> str:
    """Has a column for each measure that one of its rows has. Without rows it is empty."""
    shown = [
        (name, place, figures)
        for place, rows in results.items()
        for name, figures in rows.items()
        if shows(name, figures)
    ]
    if not shown:
        return ""
    shown.sort(key=lambda row: row[0])
    measures = [measure for measure in Measure if any(measure in row[2] for row in shown)]
    lines = [[subject, "On", *(measure.value for measure in measures)]]
    for name, place, figures in shown:
        lines.append([f"`{name}`", place, *(cell(figures.get(measure)) for measure in measures)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
