import pandas
import pytest

import numbaformer as nf
from numbaformer.data.label_names import parse_label_names, read_label_names

DESCRIBED = {"lost card": "My card is gone, or stolen.", "退款": ""}


@pytest.mark.parametrize(
    "given", ["lost card, 退款", "lost card，退款,", ["lost card", "退款"], '["lost card", "退款"]']
)
def test_names_come_in_a_list_or_with_commas(given):
    assert read_label_names(given) == {"lost card": "", "退款": ""}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "\ufefflost card: My card is gone, or stolen.\r\n\r\n退款 \r\n"),
        ("labels.txt", "lost card\tMy card is gone, or stolen.\n退款"),
        ("labels.csv", 'label,description\nlost card,"My card is gone, or stolen."\n退款,\n'),
        (
            "labels.csv",
            "Our labels\n\ndescription;id;Label\nMy card is gone, or stolen.;1;lost card\n;2;退款\n",
        ),
        ("labels.csv", ',lost card,"My card is gone, or stolen."\n,退款,\n'),
        ("labels.json", '{\n "lost card": "My card is gone, or stolen.",\n "退款": null\n}'),
    ],
)
def test_a_file_may_describe_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_label_names(str(tmp_path / name)) == read_label_names(tmp_path / name) == DESCRIBED


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("labels.json", '// ours\n{"a": "b", "c": "d"}', "not valid JSON"),
        ("labels.csv", "one,lost card,gone\ntwo,refund,money\n", "more than a label and its description"),
    ],
)
def test_a_file_that_is_unclear_is_refused(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(nf.InputError, match=cause):
        read_label_names(tmp_path / name)


@pytest.mark.parametrize("row", [0, 2])
def test_a_label_may_be_called_description(row, tmp_path):
    names = ["abbreviation", "entity", "human", "location"]
    names.insert(row, "description")
    (tmp_path / "labels.csv").write_text("".join(f"{name},Asks for one.\n" for name in names))
    assert list(read_label_names(tmp_path / "labels.csv")) == names


def test_a_workbook_may_list_them(tmp_path):
    pandas.DataFrame({"类别": list(DESCRIBED)}).to_excel(tmp_path / "labels.xlsx", index=False)
    assert list(read_label_names(tmp_path / "labels.xlsx")) == list(DESCRIBED)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("lables.txt", "no file lables.txt"),
        (["refund"], "2 to 10,000 labels"),
        ("refund,Refund", "given twice"),
        ("0,1", "no words"),
        ([0, 1], "must be text"),
        (3, "list of names"),
    ],
)
def test_bad_labels_are_refused(given, cause):
    with pytest.raises(nf.InputError, match=cause):
        read_label_names(given)


def test_parsing_opens_no_file(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\n")
    with pytest.raises(nf.InputError, match="not 1"):
        parse_label_names(str(tmp_path / "labels.txt"))
