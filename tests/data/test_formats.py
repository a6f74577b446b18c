"""Each format, and each shape of tagged data, gives what its plainest form does."""

import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from numbaformer import InputError
from numbaformer.data.labels import check_classes, choose_labels, find_gaps
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.data.tags import entity_spans
from numbaformer.tasks.schemas.labelled import read_labelled
from numbaformer.tasks.schemas.tagged import read_tagged
from tests.data.test_pairs import read_pairs

CASES = Path(__file__).parents[1] / "cases"
ROWS = [(f"a film, number {i}", str(i % 2)) for i in range(8)]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])


def entities(data, **reading):
    sentences = read_tagged(data, Reading(**reading), LoadReport())
    return [(text, [(text[a:b], kind) for a, b, kind in entity_spans(marks)]) for text, marks in sentences]


@pytest.fixture
def saved(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return saved


LABELLED = {
    **{
        f"{orient}.json": FRAME.to_json(orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "indented.json": FRAME.to_json(orient="records", indent=2),
    "array.jsonl": FRAME.to_json(orient="records"),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "lines.txt": FRAME.to_json(orient="records", lines=True),
    "wrapped.json": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "rows.json": json.dumps(ROWS),
    "index.csv": FRAME.to_csv(),
    "own names.csv": FRAME.set_axis(["Kritik", "Urteil"], axis=1).to_csv(),
    "data.parquet": FRAME.to_parquet(),
    "first.train": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "last.txt": "".join(f"{text}\t__label__{label}\n" for text, label in ROWS),
    "stsa.binary.train": "".join(f"{label} {text}\n" for text, label in ROWS),
}


@pytest.mark.parametrize("name", LABELLED)
def test_labelled_texts_read_the_same_in_any_format(name, saved):
    assert [
        (*texts, label)
        for texts, label, _ in read_labelled(saved(name, LABELLED[name]), Reading(), LoadReport())
    ] == ROWS


def test_a_memorys_markup_is_no_text_and_its_source_language_comes_first(saved):
    unit = '<tu><tuv xml:lang="de-DE"><seg>Tür</seg></tuv>'
    unit += '<tuv xml:lang="EN-us"><note>n</note><seg>{}</seg></tuv></tu>'
    text = '<?xml version="1.0" encoding="UTF-16"?><tmx><header srclang="en-US"/><body>{}</body></tmx>'
    source = "<bpt>&lt;b></bpt>A <hi>door</hi><ept>&lt;/b></ept> &amp; more"
    path = saved("m.tmx", text.format(unit.format(source)).encode("utf-16"))
    assert read_pairs(path, Reading()) == [("A door & more", "Tür", 1)]
    with pytest.raises(InputError, match="entities"):
        read_pairs(saved("m.tmx", '<!DOCTYPE t [<!ENTITY a "aaaa">]><tmx/>'), Reading())


@pytest.mark.parametrize(
    "name",
    ["numbered.tsv", "sentence_ids.csv", "lists.jsonl", "spans.jsonl", "comments.tsv", "plain_types.conll"],
)
def test_the_words_and_entities_of_each_tagged_case_are_found(name):
    found = entities(CASES / name)
    assert len(found) >= 8
    assert found[0][0].startswith("Today Osric likes Oslo")
    assert [text for text, _ in found[0][1]][:2] == ["Osric", "Oslo"]


def test_parts_of_speech_are_an_entity_a_word_and_a_fused_token_is_one_word(saved):
    assert entities(CASES / "pos.conllu")[0][1][:2] == [("Today", "ADV"), ("Osric", "PROPN")]
    words = ["1-2 du _ _", "1 de de ADP", "2 le le DET", "2.1 x x X", "3 Ada Ada PROPN", "4 King King PROPN"]
    path = saved("a.conllu", "".join(word.replace(" ", "\t") + "\t_" * 6 + "\n" for word in words))
    assert entities(path) == [("du Ada King", [("du", "ADP"), ("Ada", "PROPN"), ("King", "PROPN")])]


WORDS, TAGS = [["Ada", "King", ",", "wrote"], ["In", "Rome"]], [["B-PER", "I-PER", "O", "O"], ["O", "B-LOC"]]
LISTS = pd.DataFrame({"id": [1, 2], "tokens": WORDS, "ner_tags": TAGS})
SPANS = [(0, 8, "PER"), (3, 7, "LOC")]


def word_rows(layout, between="", top=""):
    sentences = (
        "".join(
            layout.format(s=s, i=i, w=w, t=t, first=f"Sentence: {s}" * (i == 1), plain=t[2:] or t)
            for i, (w, t) in enumerate(zip(*own, strict=True), 1)
        )
        for s, own in enumerate(zip(WORDS, TAGS, strict=True))
    )
    return top + between.join(sentences)


def span_records(make):
    return "".join(
        json.dumps(make(" ".join(words), *span)) + "\n" for words, span in zip(WORDS, SPANS, strict=True)
    )


TAGGED = {
    "kaggle.csv": word_rows('{first},"{w}",NN,{t}\n', top="Sentence #,Word,POS,Tag\n"),
    "ids.tsv": word_rows("s{s}\t{w}\t{t}\n"),
    "ids.csv": word_rows("{s},{w},{t}\n", top="sentence_id,words,labels\n"),
    "quoted.tsv": word_rows('"{i}.0"\t"{w}"\t"{t}"\n\n'),
    "counted.txt": word_rows("{i} {w} {t}\n"),
    "tag first.csv": word_rows("{t};{w}\n", ";\n", "Tag;Word\n"),
    "nested.tsv": word_rows("{i}\t{w}\t{t}\tO\n", "\n#\tsource\t[2031]\n"),
    "chunks.txt": word_rows("{w} NN B-NP {t}\n", "\n"),
    "plain.tsv": word_rows("{w}\t{plain}\n", "\n"),
    "underscores.tsv": word_rows("{w}\t{t}\n", "\n").replace("-", "_"),
    "lists.csv": LISTS.to_csv(),
    "lists.tsv": LISTS.to_csv(sep="\t", index=False),
    "lists.json": LISTS.to_json(orient="records"),
    "lists.parquet": LISTS.to_parquet(),
    "prodigy.jsonl": span_records(
        lambda t, a, b, k: {"text": t, "spans": [{"start": a, "end": b, "label": k}]}
    ),
    "spacy.jsonl": span_records(lambda t, *span: {"text": t, "entities": [span]}),
    "studio.jsonl": span_records(
        lambda t, a, b, k: {"text": t, "label": [{"start": a, "end": b, "labels": [k]}]}
    ),
}
EXPECTED = [("Ada King , wrote", [("Ada King", "PER")]), ("In Rome", [("Rome", "LOC")])]


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences_read_the_same_in_any_shape(name, saved):
    assert entities(saved(name, TAGGED[name])) == EXPECTED


def test_tags_in_memory_and_as_a_data_sets_numbers(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    table = pa.table({"tokens": WORDS, "ner_tags": [list(map(names.index, tags)) for tags in TAGS]})
    features = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "t.parquet"
    )
    assert (
        entities(tmp_path / "t.parquet")
        == entities(LISTS)
        == entities(zip(WORDS, TAGS, strict=True))
        == EXPECTED
    )
    with pytest.raises(InputError, match="Numbers do not say where an entity begins"):
        entities(table)


@pytest.mark.parametrize(
    ("spans", "cause"), [([[0, 99, "A"]], "within its 5 characters"), ([[0, 3, "A"], [2, 5, "B"]], "overlap")]
)
def test_a_span_that_cannot_be_learned_names_its_row(spans, cause):
    with pytest.raises(InputError, match=f"row 2 .*{cause}"):
        entities([{"text": "a", "spans": [[0, 1, "A"]]}, {"text": "a b c", "spans": spans}])


@pytest.mark.parametrize(
    ("counts", "gaps"),
    [
        ({"+": 9, "-": 9, "#DIV/0!": 1}, {"#DIV/0!"}),
        ({"spam": 9, "-": 9}, set()),
        ({"pos": 50, "neg": 50, "nan": 9, "?": 3, "N/A": 2}, {"nan", "?", "N/A"}),
        ({"0": 50, "1": 50, "2": 50, "-1": 3}, {"-1"}),
        ({"0": 50, "1": 50, "-1": 3}, set()),
    ],
)
def test_a_mark_for_no_label_is_told_from_a_class(counts, gaps):
    assert (find_gaps(counts, None), find_gaps(counts, True)) == (gaps, set())


def test_a_common_na_and_two_common_spellings_are_questions_and_a_rare_spelling_is_named():
    with pytest.raises(InputError, match="--exact-labels makes it a class"):
        find_gaps({"EU": 20, "APAC": 20, "NA": 20}, None)
    merges = []
    assert choose_labels({"pos": 2, "Pos": 90, "1.0": 5}, None, merges) == ["1.0", "Pos"]
    assert "'Pos' (90 times) and 'pos' (2)" in merges[0]


@pytest.mark.parametrize(
    ("labels", "column", "cause"),
    [
        (["0,5", "1,5", "3"], "label", "task score"),
        (map(str, range(40)), "price", "task score"),
        (["a|b", "b|c", "a", "c"], "label", "multi-label"),
        (["toxic insult", "toxic", "insult"], "label", "multi-label"),
        (map(str, range(77)), "label", None),
        (["very good", "very bad", "good", "bad"], "label", None),
        (["Health, beauty", "Home, garden", "sports/golf", "sports/tennis"], "label", None),
    ],
)
def test_scores_and_joined_labels_are_told_from_classes(labels, column, cause):
    counts = Counter(list(labels) * 3)
    check_classes(counts, column, exact=True)
    if cause:
        with pytest.raises(InputError, match=cause):
            check_classes(counts, column, None)
    else:
        check_classes(counts, column, None)
