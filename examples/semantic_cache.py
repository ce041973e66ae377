"""A semantic cache: serve a stored answer only where it is right at a stated precision.

    python examples/semantic_cache.py questions.csv --precision 0.95 --capacity 1000

The file has a header, then a question and its answer on each row. Any set of intents will do, such as
BANKING77's, with the intent as the answer. The rows stand in for traffic, and their answers for the costly
model behind the cache.
"""

import argparse
import csv
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count

import torchcal

WARM_SHARE, CALIBRATION_SHARE = 0.05, 0.3  # of the rows; the rest are served


class SemanticCache:
    """Answers from the nearest stored question where that is safe, and otherwise asks the backend."""

    def __init__(self, encoder, backend: Callable[[str], str], precision: float, capacity: int) -> None:
        self.search = torchcal.CalibratedSearch(encoder, score="cosine")
        self.backend, self.precision, self.capacity = backend, precision, capacity
        self._by_last_use: OrderedDict[int, None] = OrderedDict()
        self._ids = count()

    def store(self, questions: Sequence[str], answers: Sequence[str]) -> None:
        """An answer is its question's label. Each change brings the guarantee up to date."""
        ids = [next(self._ids) for _ in questions]
        self.search.enroll(list(questions), answers, append=True, ids=ids)
        self._by_last_use.update(dict.fromkeys(ids))
        n_too_many = len(self._by_last_use) - self.capacity
        if n_too_many > 0:
            self.search.remove(ids=[self._by_last_use.popitem(last=False)[0] for _ in range(n_too_many)])

    def ask(self, question: str) -> tuple[str, bool]:
        """The answer, and whether it came from the cache."""
        index, _, accepted = self.search.identify([question], precision=self.precision)
        if accepted[0]:
            self._by_last_use.move_to_end(self.search.ids_of(index).item())
            return self.search.labels_of(index).item(), True
        answer = self.backend(question)
        self.store([question], [answer])
        return answer, False


def simulate(encoder, rows: list[tuple[str, str]], precision: float, capacity: int) -> tuple[float, float]:
    """The share of questions served from the cache, and the share of those answers that was right."""
    rows = random.Random(0).sample(rows, len(rows))
    n_warm, n_known = round(WARM_SHARE * len(rows)), round((WARM_SHARE + CALIBRATION_SHARE) * len(rows))
    cache = SemanticCache(encoder, dict(rows).__getitem__, precision, capacity)
    cache.store(*zip(*rows[:n_warm], strict=True))
    # A sample of past traffic, with the answers that the backend gave. It is never stored in the cache.
    questions, answers = zip(*rows[n_warm:n_known], strict=True)
    cache.search.calibrate(list(questions), answers)

    n_hits = n_right = 0
    for question, truth in rows[n_known:]:
        answer, is_hit = cache.ask(question)
        n_hits += is_hit
        n_right += is_hit and answer == truth
    return n_hits / (len(rows) - n_known), n_right / max(1, n_hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", help="a CSV file of questions and their answers")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--capacity", type=int, default=1000)
    arguments = parser.parse_args()
    with open(arguments.questions, newline="", encoding="utf-8-sig") as file:
        rows = [(row[0], row[1]) for row in list(csv.reader(file))[1:] if len(row) > 1]
    if WARM_SHARE * len(rows) < 1:
        parser.error(f"{arguments.questions} has only {len(rows)} rows with a question and an answer")

    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(arguments.model)
    hit_rate, precision = simulate(encoder, rows, arguments.precision, arguments.capacity)
    print(f"served {hit_rate:.1%} of the questions from the cache, and {precision:.1%} of those rightly")


if __name__ == "__main__":
    main()
