"""examples/deduplicate.py, with counts of letters in place of a pretrained network."""

import csv
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "deduplicate.py")
WORDS = [
    "".join(word) for word in np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (60, 12))
]
ROWS = [[f"{i:03}", word + ending] for i, word in enumerate(WORDS) for ending in ("", ", é")]


def count_letters(texts):
    return np.array(
        [[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyzé"] for text in texts], float
    )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the script for a person who goes by the ids. Returns the questions that they answered."""
    monkeypatch.chdir(tmp_path)
    library = SimpleNamespace(SentenceTransformer=lambda name: SimpleNamespace(encode=count_letters))
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)

    def run(*options, patience=1000):
        questions = []

        def answer(prompt):
            if len(questions) == patience:
                raise KeyboardInterrupt
            first, second = capsys.readouterr().out.splitlines()[-2:]
            questions.append((first, second))
            return " Y" if first.split("|")[0] == second.split("|")[0] else "no"

        monkeypatch.setattr("builtins.input", answer)
        monkeypatch.setattr(sys, "argv", [SCRIPT, "in.csv", "name", "--precision", "0.9", *options])
        runpy.run_path(SCRIPT, run_name="__main__")
        return questions

    return run


def write(rows, before="", **dialect):
    with open("in.csv", "w", newline="", encoding="utf-8-sig") as file:
        file.write(before)
        csv.writer(file, **dialect).writerows(rows)


def written(**dialect):
    with open("in-groups.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, **dialect))


@pytest.mark.parametrize(("before", "delimiter"), [("", ","), ("Every name we sell\n\n", ";")])
def test_it_groups_the_rows_over_two_sittings(run, before, delimiter):
    write([["id", " Name"], ["999", " "], *ROWS], before, delimiter=delimiter)
    questions = run("--budget", "100", patience=13) + run("--budget", "100")
    assert len(questions) == len(set(questions)) == 100
    expected = [[str(int(row[0])), *row] for row in ROWS]
    assert written(delimiter=delimiter) == [["duplicate_group", "id", " Name"], ["", "999", " "], *expected]


def test_cells_stay_text_in_a_spreadsheet(run):
    cells = ["=1+1", " @SUM(A1)", "+44 20", "-2+3", "-2.5", "NA", "007"]
    write([["=id", "name"], *([cell, word] for cell, word in zip(cells, WORDS, strict=False))])
    run()
    expected = ["'=id", "'=1+1", "' @SUM(A1)", "'+44 20", "'-2+3", "-2.5", "NA", "007"]
    assert [row[1] for row in written()] == expected


def test_one_column_is_enough(run):
    write([["name"], ["red fox"], ["grey wolf"]])
    run()
    assert written() == [["duplicate_group", "name"], ["0", "red fox"], ["1", "grey wolf"]]


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([["id", "title"], *ROWS], (), "no column 'name'"),
        ([["name", "name"], *ROWS], (), "one column 'name'"),
        ([["id", "name"], ["1", "a", "b"], *ROWS], (), "line 2"),
        ([["id", "name"]], (), "at least two rows"),
        ([["id", "name"], *ROWS], ("--encoding", "ascii"), "pass --encoding"),
        ([["id", "name"], *ROWS], ("--output", "in.csv"), "another file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(run, rows, options, words):
    write(rows)
    with pytest.raises(SystemExit, match=words):
        run(*options)


def test_answers_are_never_applied_to_a_changed_file(run):
    write([["id", "name"], *ROWS])
    run(patience=3)
    write([["id", "name"], *ROWS[::-1]])
    with pytest.raises(SystemExit, match="other texts"):
        run()
