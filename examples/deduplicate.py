"""Find the duplicate rows of a CSV file, by answering a few hundred questions at the terminal.

    python examples/deduplicate.py products.csv name

It writes the rows again, each with the number of its group. Stop at any time: the same command resumes.
"""

import argparse
import hashlib
import io
import re
import sys
from pathlib import Path

import pandas as pd
import torch

import torchcal

SEPARATORS = ",;\t|"
ANSWERS = {"y": True, "yes": True, "n": False, "no": False}
# A spreadsheet runs a cell that starts like this, unless it is a plain negative number.
FORMULA = re.compile(r"(?!-\d+([.,]\d+)?$)\s*[=+\-@]")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("column", help="the name of the column that holds the text")
    parser.add_argument("--output", type=Path, help="by default NAME-groups.csv, beside the input")
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--budget", type=int, default=400, help="the most questions, over all sittings")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
    return parser.parse_args()


def read_table(path, column, encoding):
    """All cells as text, the chosen column, and the separator. The header is the line that names it."""
    text, column = path.read_text(encoding), column.strip().casefold()
    names_it = rf'(^|[{SEPARATORS}])[ "]*{re.escape(column)}[ "]*($|[{SEPARATORS}])'
    lines = text.split("\n")
    first = next((i for i, line in enumerate(lines) if re.search(names_it, line.casefold())), None)
    if first is None:
        raise ValueError(f"{path} has no column {column!r}. It starts with {text.strip()[:80]!r}")
    separator = max(SEPARATORS, key=re.sub('"[^"]*"', "", lines[first]).count)

    # With no header given, a row that has too many cells is an error, and is not silently shifted.
    cells = pd.read_csv(
        io.StringIO(text), sep=separator, skiprows=first, header=None, dtype=str, na_filter=False
    )
    table = cells[1:].set_axis(cells.iloc[0], axis=1).reset_index(drop=True)
    chosen = table.loc[:, table.columns.str.strip().str.casefold() == column]
    if chosen.shape[1] != 1:
        raise ValueError(f"{path} must have one column {column!r}, but has {list(table.columns)}")
    return table, chosen.iloc[:, 0].map(lambda cell: " ".join(cell.split())), separator


def start_or_resume(texts, progress, fingerprint, options):
    if progress.exists():
        saved = torch.load(progress, map_location="cpu")
        if saved["fingerprint"] != fingerprint:
            raise ValueError(
                f"{progress} holds answers for other texts or options: move it, or pass --output"
            )
        return torchcal.load(saved["state"])

    from sentence_transformers import SentenceTransformer

    join = torchcal.CalibratedJoin(precision=options.precision)
    # Embedded first, so that the saved progress does not hold the network.
    return join.enroll(SentenceTransformer(options.model).encode(texts))


def ask_person(number, rows):
    """Whether two rows are the same thing. Raises EOFError if the person stops."""
    print(f"\nQuestion {number}")
    for cells in rows:
        print("   ", "".join(c if c.isprintable() else " " for c in " | ".join(cells)))
    while (reply := input("The same? [y]es, [n]o, [q]uit: ").strip().lower()) not in ANSWERS:
        if reply in ("q", "quit"):
            raise EOFError
    return ANSWERS[reply]


def interview(join, table, budget, save):
    """Ask round after round, and keep every answer, even those of a round that is cut short."""
    while len(pairs := join.ask(budget)):
        n_before, answers = len(join.judgements.same), []
        try:
            for pair in pairs.tolist():
                answers.append(ask_person(n_before + len(answers) + 1, table.iloc[pair].to_numpy()))
        finally:
            if answers:
                join.ask(n_before + len(answers))  # a smaller budget asks for the first pairs only
                join.tell(answers)
                save()


def write_groups(table, groups, path, separator):
    """A row with no text is in no group."""
    cells = pd.DataFrame([list(table.columns), *table.to_numpy()])
    cells = cells.map(lambda cell: f"'{cell}" if FORMULA.match(cell) else cell)
    cells.insert(0, "group", ["duplicate_group", *groups.astype(str).reindex(table.index, fill_value="")])
    cells.to_csv(path, sep=separator, header=False, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def deduplicate(options):
    output = options.output or options.csv.with_name(f"{options.csv.stem}-groups.csv")
    if not output.parent.is_dir() or (output.exists() and output.samefile(options.csv)):
        raise ValueError(f"--output must be another file than the input, in an existing folder: {output}")
    table, texts, separator = read_table(options.csv, options.column, options.encoding)
    texts = texts[texts != ""]
    if len(texts) < 2:
        raise ValueError(f"{options.csv} needs at least two rows with text in {options.column!r}")

    progress = output.with_name(f"{output.name}.progress")
    fingerprint = hashlib.sha256(repr((list(texts), options.model, options.precision)).encode()).hexdigest()
    join = start_or_resume(list(texts), progress, fingerprint, options)

    def save():
        unfinished = progress.with_name(f"{progress.name}.new")  # a crash must not spoil the last save
        torch.save({"fingerprint": fingerprint, "state": join.state_dict()}, unfinished)
        unfinished.replace(progress)

    try:
        interview(join, table.loc[texts.index], options.budget, save)
    except (EOFError, KeyboardInterrupt):
        print("\nStopped. Run the same command to go on.")
    if join.calibrated:
        write_groups(table, pd.Series(join.groups().numpy(force=True), texts.index), output, separator)
        print(f"\n{join.report()}\nSaved {output}")


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # not every terminal can show every letter
    try:
        deduplicate(arguments)
    except UnicodeDecodeError as error:
        sys.exit(f"{arguments.csv} has another encoding: pass --encoding, such as cp1252 or utf-16 ({error})")
    except (ValueError, LookupError, OSError) as error:
        sys.exit(str(error))
