"""Time and memory of all-pairs calibration against size."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def save_chart(rows: list[dict[str, Any]], path: Path) -> None:
    series: dict[str, list[tuple[int, float, float]]] = {}
    for row in rows:
        if row["job"] == "calibrate all pairs":
            n = int(row["size"].split()[0].replace(",", ""))
            if row["size"] == f"{n:,} × 128, {n // 20:,} classes":
                for result in [row | {"peer": "torchcal"}, *row["peers"]]:
                    series.setdefault(result["peer"].replace("`", ""), []).append(
                        (n, result["seconds"], result["MB"])
                    )
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for i, (name, points) in enumerate(series.items()):
        sizes, seconds, megabytes = zip(*points, strict=True)
        time.loglog(sizes, seconds, "o-", label=name, color=f"C{i}")
        if "bare" not in name:
            memory.loglog(sizes, [max(1, size) for size in megabytes], "o-", color=f"C{i}")
    time.set(xlabel="items", ylabel="seconds", title="Calibrating on all pairs")
    memory.set(xlabel="items", ylabel="MB above the input", title="Peak memory")
    time.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
