"""Students beside their teachers and other small models: `python -m bench.races.students DATA --peer PYTHON`.

That Python needs `pip install "model2vec[train,distill]" setfit "pyarrow<25"`. Each of `--sides` is trained,
with each of `--seeds`, and then all that `--runs` holds are timed. Results are added to those in `--out`.
"""

import gzip
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numbaformer as nf
from bench import sides
from bench.labelled import rows_of
from bench.races.quality import MINILM

PEER_SCRIPT = Path(__file__).parents[1] / "peers/students.py"
BAGS = "model2vec", "tfidf", "tfidf-words"
TIMED_SOURCES = 100


class Job(NamedTuple):
    metric: str
    speedup: float
    peers: tuple[str, ...] = ()
    teacher: str | None = None  # by default MiniLM, tuned on the labelled rows
    options: Mapping[str, str] = {}  # with which it answers


JOBS = {
    "banking77": Job("accuracy", 10, (*BAGS, "setfit")),
    "sst2": Job("accuracy", 3, BAGS),
    "sick": Job("spearman", 3, BAGS, MINILM),
    "multi30k": Job("bleu", 3, (), "google-t5/t5-small", {"prefix": "translate English to German: "}),
}


class Rows(NamedTuple):
    labelled: list[Any]  # from which the teacher learns
    texts: list[str]  # from which the student does
    test: list[Any]


def rows_for(name: str, data: Path) -> Rows:
    if name == "multi30k":

        def lines(file: str) -> list[str]:
            return gzip.decompress((data / name / f"{file}.gz").read_bytes()).decode().splitlines()

        test = list(zip(lines("test_2016_flickr.en"), lines("test_2016_flickr.de"), strict=True))
        return Rows([], lines("train.en"), test)
    if name == "sick":  # whose two parts share many sentences
        train, test = rows_of("relatedness", data)
        scored = {text for row in test for text in row[:2]}
        return Rows([], sorted({text for row in train for text in row[:2]} - scored), test)
    train, test = rows_of(name, data)
    labelled = train
    if name == "banking77":
        import pandas

        labelled = list(pandas.read_csv(data / name / "train_10.csv.gz").itertuples(index=False, name=None))
    return Rows(labelled, [text for text, _ in train], test)


class Race:
    def __init__(self, name: str, options: Any) -> None:
        self.job, self.rows, self.options = JOBS[name], rows_for(name, options.data), options
        self.name, self.results = name, sides.saved(options).get(name, {})
        self.teacher = self.job.teacher or self.folder("teacher")

    def folder(self, side: str) -> Path:
        return Path(self.options.runs, f"{self.name}-{side}")

    def train(self, side: str, seed: int) -> None:
        """There is one teacher, and the seed changes only those that learn from it."""
        out, start = self.folder(side), time.process_time()
        run = {"out": out, "overwrite": True, "threads": self.options.threads}
        if side == "teacher":
            if not self.job.teacher:
                nf.train("classify", self.rows.labelled, from_=MINILM, **run)
            pipe = nf.load(self.teacher)
            size = 4e-6 * sum(each.size for each in pipe.model.parameters().values())
            self.record(side, 0, pipe.evaluate(self.rows.test, **self.job.options)[self.job.metric], size)
        elif side == "student":
            wishes = {"speedup": self.job.speedup, "seed": seed, **self.job.options}
            student = nf.distil(self.teacher, self.rows.texts, **run, **wishes)
            self.results.setdefault(side, {})["processor_seconds"] = round(time.process_time() - start)
            self.score_exports(student, seed)
        else:
            words = [self.options.peer, "-P", PEER_SCRIPT, "train", side, self.peers_rows(), out, str(seed)]
            done = subprocess.run(words, stdout=subprocess.PIPE, check=True, env=self.environment())
            self.record(side, seed, **json.loads(done.stdout.splitlines()[-1]))

    def score_exports(self, student: nf.Pipeline, seed: int) -> None:
        """A student's size is that of its ONNX graph and its vocabulary."""
        for side, int8 in (("student", False), ("student-int8", True)):
            export = self.folder(f"{side}-onnx")
            shutil.rmtree(export, ignore_errors=True)
            nf.export.to_onnx(student, export, int8=int8)
            size = sum(path.stat().st_size for path in export.iterdir()) / 1e6
            pipe = nf.load(export) if int8 else student
            self.record(side, seed, pipe.evaluate(self.rows.test)[self.job.metric], size)

    def record(self, side: str, seed: int, score: float, mb: float) -> None:
        own = self.results.setdefault(side, {})
        own.setdefault("scores", {})[str(seed)] = round(score, 2)
        own["mb"] = round(mb, 2)

    def peers_rows(self) -> Path:
        if not (file := self.folder("rows.json")).exists():
            labels, texts = dict(self.rows.labelled), self.rows.texts
            labelled = len(labels)
            if labels:
                others = [text for text in texts if text not in labels]
                labels |= dict(zip(others, nf.load(self.teacher).predict(others), strict=True))
            rows = {"texts": list(labels) or texts, "labels": list(labels.values()), "labelled": labelled}
            file.write_text(json.dumps(rows | {"test": self.rows.test}))
        return file

    def environment(self) -> dict[str, str]:
        names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"
        return os.environ | sides.KEEP_MEMORY | dict.fromkeys(names, str(self.options.threads))

    def time(self) -> None:
        """From the test texts to their answers, in one call. The sides take turns, after a warm-up."""
        texts = [row[0] for row in self.rows.test][: TIMED_SOURCES if self.job.metric == "bleu" else None]
        ours = {
            "teacher": self.teacher,
            "student": self.folder("student"),
            "student-int8": self.folder("student-int8-onnx"),
        }
        with ExitStack() as running:
            timers = {side: self.our_timer(side, path, texts) for side, path in ours.items()}
            for side in filter(self.results.__contains__, self.job.peers):
                timers[side] = self.peers_timer(side, running)
            seconds: dict[str, list[float]] = {side: [] for side in timers}
            for _ in range(1 + self.options.rounds):
                for side, timer in timers.items():
                    time.sleep(0.1)  # in which the last side's threads stop spinning
                    seconds[side].append(timer())
        for side, times in seconds.items():
            self.results[side]["texts_a_second"] = [round(len(texts) / each) for each in times[1:]]

    def our_timer(self, side: str, path: Any, texts: list[str]) -> Callable[[], float]:
        pipe = nf.load(path, threads=self.options.threads)
        options = self.job.options if side == "teacher" else {}
        answer = partial(pipe.embed if pipe.pooling() else pipe.predict, texts, **options)

        def timer() -> float:
            start = time.perf_counter()
            answer()
            return time.perf_counter() - start

        return timer

    def peers_timer(self, side: str, running: ExitStack) -> Callable[[], float]:
        words = [self.options.peer, "-P", PEER_SCRIPT, "time", side, self.peers_rows(), self.folder(side)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = running.enter_context(subprocess.Popen(words, env=self.environment(), **pipes))

        def timer() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        return timer


def race(name: str, options: Any) -> dict[str, Any]:
    found = Race(name, options)
    for side in ("teacher", "student", *found.job.peers):
        if side in options.sides:
            for seed in [0] if side == "teacher" else options.seeds:
                found.train(side, seed)
    if options.rounds:
        found.time()
    return found.results


def main() -> None:
    parser, every_side = sides.data_parser(__doc__), ["teacher", "student", *JOBS["banking77"].peers]
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--sides", nargs="*", choices=every_side, default=every_side)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer", metavar="PYTHON")
    sides.run_each(parser.parse_args(), race)


if __name__ == "__main__":
    main()
