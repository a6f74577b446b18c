"""The other sides of `bench.races.students`. It imports nothing of ours.

`train PEER ROWS OUT SEED` learns from ROWS, a JSON file, and prints its score and size. `time PEER ROWS OUT`
predicts the test texts for each line of its input, and prints the seconds.

A classifier gets all that our student does: the teacher's labelled rows, and its labels for the other texts.
"""

import json
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the student in SetFit's guide to distillation


class TfIdf:
    """Words and pairs of them, and runs of 2 to 5 characters."""

    has_characters = True

    def train(self, rows: dict[str, Any], out: Path, seed: int) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_pipeline, make_union

        options = {"sublinear_tf": True, "dtype": np.float32}
        parts = [TfidfVectorizer(ngram_range=(1, 2 if rows["labels"] else 1), **options)]
        if self.has_characters:
            parts.append(TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, **options))
        steps = [make_union(*parts)]
        features = steps[0].fit_transform(rows["texts"])
        if rows["labels"]:
            steps.append(_regression(features, np.array(rows["labels"]), seed))
        (out / "model.pickle").write_bytes(pickle.dumps(make_pipeline(*steps)))

    def load(self, out: Path, classifies: bool) -> Any:
        model = pickle.loads((out / "model.pickle").read_bytes())
        return model.predict if classifies else model.transform


class TfIdfOfWords(TfIdf):
    has_characters = False


def _regression(features: Any, labels: Any, seed: int) -> Any:
    """A tenth of the rows choose the penalty."""
    from sklearn.linear_model import LogisticRegression

    is_held = np.random.default_rng(seed).random(len(labels)) < 0.1
    model, scores = LogisticRegression(warm_start=True, max_iter=300), {}
    for strength in (3, 10, 30, 100):
        model.set_params(C=strength).fit(features[~is_held], labels[~is_held])
        scores[strength] = model.score(features[is_held], labels[is_held])
    return model.set_params(C=max(scores, key=scores.__getitem__)).fit(features, labels)


class Model2Vec:
    """Static embeddings, distilled from MiniLM. A classifier tunes them under a head. All is by default."""

    def train(self, rows: dict[str, Any], out: Path, seed: int) -> None:
        from model2vec import StaticModel
        from model2vec.distill import distill
        from model2vec.train import StaticModelForClassification

        if not (static := out.parent / "static-minilm").exists():
            distill(MINILM, device="cpu").save_pretrained(static)
        model = StaticModel.from_pretrained(static)
        if rows["labels"]:
            classifier = StaticModelForClassification.from_static_model(model=model)
            model = classifier.fit(rows["texts"], rows["labels"], random_seed=seed).to_pipeline()
        model.save_pretrained(out)

    def load(self, out: Path, classifies: bool) -> Any:
        from model2vec import StaticModel
        from model2vec.inference import StaticModelPipeline

        if classifies:
            return StaticModelPipeline.from_pretrained(out).predict
        return StaticModel.from_pretrained(out).encode


class SetFit:
    """Its body learns from 2 iterations of pairs of the labelled rows, and its head from every row."""

    def train(self, rows: dict[str, Any], out: Path, seed: int) -> None:
        from datasets import Dataset
        from setfit import SetFitModel, Trainer, TrainingArguments

        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        arguments = TrainingArguments(str(out), num_iterations=2, seed=seed, **quiet)
        texts, labels = rows["texts"][: rows["labelled"]], rows["labels"][: rows["labelled"]]
        model = SetFitModel.from_pretrained(SMALL)
        trainer = Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels}))
        trainer.train_embeddings(texts, labels)
        trainer.train_classifier(rows["texts"], rows["labels"])
        model.save_pretrained(out)

    def load(self, out: Path, classifies: bool) -> Any:
        from setfit import SetFitModel

        return SetFitModel.from_pretrained(str(out)).predict


PEERS = {"tfidf": TfIdf(), "tfidf-words": TfIdfOfWords(), "model2vec": Model2Vec(), "setfit": SetFit()}


def score(predict: Any, rows: dict[str, Any]) -> float:
    """Accuracy; or for pairs, the Spearman correlation of their cosines."""
    from scipy.sparse import csr_array
    from scipy.stats import spearmanr
    from sklearn.preprocessing import normalize

    *columns, truth = map(list, zip(*rows["test"], strict=True))
    if rows["labels"]:
        return 100 * float(np.mean(np.array(predict(columns[0])) == truth))
    first, second = (normalize(csr_array(predict(texts))) for texts in columns)
    return 100 * float(spearmanr(first.multiply(second).sum(1), truth).statistic)


def main(action: str, name: str, file: str, folder: str, seed: str = "0") -> None:
    peer, rows, out = PEERS[name], json.loads(Path(file).read_text()), Path(folder)
    if action == "train":
        out.mkdir(exist_ok=True)
        peer.train(rows, out, int(seed))
    predict = peer.load(out, bool(rows["labels"]))
    if action == "train":
        size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        print(json.dumps({"score": score(predict, rows), "mb": size / 1e6}))
        return
    texts = [row[0] for row in rows["test"]]
    for _ in sys.stdin:
        start = time.perf_counter()
        predict(texts)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
