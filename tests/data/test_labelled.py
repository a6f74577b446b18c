from collections import Counter

import pytest

from numbaformer import InputError
from numbaformer.data.labels import choose_labels
from numbaformer.data.report import LoadReport
from numbaformer.data.sources import Reading
from numbaformer.tasks.schemas.labelled import read_labelled

ROWS = [(f"a film, number {i}", "good" if i % 2 else "bad") for i in range(8)]


def read(tmp_path, text, name="data.csv", known=(), **reading):
    (tmp_path / name).write_bytes(text.encode())
    return [
        (*texts, label)
        for texts, label, _ in read_labelled(tmp_path / name, Reading(**reading), LoadReport(), known)
    ]


@pytest.mark.parametrize(
    ("top", "layout"),
    [
        ("", '"{text}",{label}\n'),
        ("", '{label},"{text}"\n'),
        (" Text ; LABEL \r\n", "{text}; {label} \r\n\r\n"),
        ("Films of the year\n\nlabel\treview\n", "{label}\t{text}\t\t\n"),
        ("Kritik;Urteil\n", "{text};{label}\n"),
        ("id;stars;text;sentiment\n", "{i};4.{i};{text};{label}\n"),
        ("", "{i}\t{text}\t{label}\n"),
        ("text;label;source\n", "{text};{label};web\n"),
    ],
)
def test_the_text_and_the_label_are_found_however_the_table_was_saved(top, layout, tmp_path):
    body = "".join(layout.format(i=i, text=text, label=label) for i, (text, label) in enumerate(ROWS))
    assert read(tmp_path, top + body) == ROWS


def test_two_texts_are_found_beside_an_id_and_a_score(tmp_path):
    top = "pair_ID\tsentence_A\tsentence_B\trelatedness_score\tentailment_judgment\n"
    text = top + "".join(f"{i}\t{text}\tand {i}\t3.{i}\t{label}\n" for i, (text, label) in enumerate(ROWS))
    expected = [(text, f"and {i}", label) for i, (text, label) in enumerate(ROWS)]
    assert read(tmp_path, text, "data.txt") == read(tmp_path, text, columns="2,3,5") == expected
    joined = read(tmp_path, text, columns="sentence_a+sentence_b,entailment_judgment")
    assert joined == [(f"{a} {b}", label) for a, b, label in expected]


@pytest.mark.parametrize("top", ["hypothesis,label,premise", "text_pair,label,text"])
def test_a_pair_is_in_the_order_of_its_names(top, tmp_path):
    assert read(tmp_path, f"{top}\nb,1,a\nd,0,c\n") == [
        ("a", "b", "1"),
        ("c", "d", "0"),
    ]


def test_two_columns_that_could_each_be_the_label_need_a_choice(tmp_path):
    text = "".join(f"{text};{label};{'xy'[i // 4]}\n" for i, (text, label) in enumerate(ROWS))
    with pytest.raises(InputError, match=r"not clear.*--columns"):
        read(tmp_path, text)
    assert read(tmp_path, text, columns="1,2") == ROWS


def test_a_first_row_whose_label_is_known_or_among_few_is_data(tmp_path):
    assert len(read(tmp_path, "fine film\tgood\npoor film\tbad\n")) == 2
    assert len(read(tmp_path, "fine film\tgood\n" + "poor film\tbad\n" * 5, known=["good", "bad"])) == 6


def test_labels_differ_in_more_than_case_spaces_and_a_decimal_point():
    spellings = Counter(
        ["10", "Very  good", "2", "2", "2.0", "very good", "very good.", "very good", "２", "2.00E+00"]
    )
    assert choose_labels(spellings, None, []) == ["2", "10", "very good"]
