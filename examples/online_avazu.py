"""Runs the online trainer on Avazu's click log, with one pass a day, 2 servers and 2 workers.

    python examples/online_avazu.py avazu.csv output

The logs are laid out by day under OUTPUT/logs, beside the job file. Each day is scored before it is
trained on. Run it again and it resumes; `tensorboard --logdir OUTPUT` has the charts.
"""

import argparse
import csv
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

JOB = """\
output: .
schedule: {{start: {start}, end: {end}, split_minutes: 1440}}
data: {{root: logs, template: "%Y%m%d", label: click}}
late: {{timeout: 0, then: skip}}  # a day that the file lacks

tables:
  features:
    dim: 8
    retention: {{decay: 0.98, min_score: 0.15, max_unseen_days: 30}}

phases:
  - name: join
    network: {{cvm: true, data_norm: {{initial_size: 10}}, tower: [32]}}
    update_tables: false
    batch_size: {batch_size}
  - name: update
    network: {{tower: [32]}}
    publish: false
    batch_size: {batch_size}

publish: {{every: 1, save_first_base: true}}
"""


def lay_out(source: Path, root: Path) -> dict[str, int]:
    """Returns each day's examples. `hour` is YYMMDDHH, of which only HH is a feature."""
    counts: dict[str, int] = {}
    with source.open(newline="", encoding="utf-8-sig") as file, ExitStack() as days:
        reader, writers = csv.DictReader(file), {}
        if not {"click", "hour"} <= set(reader.fieldnames or ()):
            sys.exit(f"{source} is not Avazu's log: it needs the columns `click` and `hour`.")
        columns = [name for name in reader.fieldnames if name != "id"]
        for row in reader:
            hour = row["hour"] or ""
            if not (len(hour) == 8 and hour.isdecimal()):
                sys.exit(
                    f"{source}, line {reader.line_num}: `hour` must be YYMMDDHH, not {hour!r}."
                )
            if (day := f"20{hour[:6]}") not in writers:
                (root / day).mkdir(parents=True, exist_ok=True)
                part = days.enter_context((root / day / "part.csv").open("w", newline=""))
                writers[day] = csv.DictWriter(part, columns, extrasaction="ignore")
                writers[day].writeheader()
            writers[day].writerow({**row, "hour": hour[6:]})
            counts[day] = counts.get(day, 0) + 1
    if not counts:
        sys.exit(f"{source} has no examples.")
    for day in counts:
        (root / day / "_SUCCESS").touch()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--servers", default="2")
    parser.add_argument("--workers", default="2")
    given = parser.parse_args()
    if not given.csv.is_file():
        parser.error(f"{given.csv} is not a file.")

    counts, job = lay_out(given.csv, given.output / "logs"), given.output / "job.yaml"
    batch_size = 32 if max(counts.values()) < 100_000 else 1024
    job.write_text(JOB.format(start=min(counts), end=max(counts), batch_size=batch_size))
    flags = ["--servers", given.servers, "--workers", given.workers]
    if status := subprocess.call([sys.executable, "-m", "tf_ps", "online", *flags, "--", job]):
        sys.exit(status)

    lines = map(json.loads, (given.output / "metrics.jsonl").read_text().splitlines())
    scored = [line for line in lines if line["auc"] is not None]
    print("day       examples  auc     copc    rows")
    for line in scored:
        print("{day}  {examples:<8}  {auc:.4f}  {copc:.4f}  {rows}".format(**line))
    if last := [line["auc"] for line in scored[-2:]]:
        print(f"mean AUC of the last two days: {sum(last) / len(last):.4f}")


if __name__ == "__main__":
    main()
