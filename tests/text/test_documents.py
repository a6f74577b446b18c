"""Translating a document changes its prose and nothing else."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import numbaformer as nf
from numbaformer.text.documents import rewrite_prose
from tests.pretrained.checkpoints import make

DOCUMENT = """\
---
title: kept
---

# A title #

A paragraph that is
wrapped, with `some_code`, *stress* and [a link](http://a.b/c_d).
Another sentence.

1. **An item**
   - [x] that holds one
     more

> A quote,\\
> broken

```python
print("kept")
```

    indented = True

| Name | a \\| b |
| --- | --- |
| 12 | snake_case_name ![kept](a.png) |
"""
SHOUTED = """\
---
title: kept
---

# A TITLE #

A PARAGRAPH THAT IS WRAPPED, WITH `some_code`, STRESS AND [A LINK](http://a.b/c_d).
ANOTHER SENTENCE.

1. **AN ITEM**
   - [x] THAT HOLDS ONE MORE

> A QUOTE,\\
> BROKEN

```python
print("kept")
```

    indented = True

| NAME | A \\| B |
| --- | --- |
| 12 | SNAKE_CASE_NAME ![kept](a.png) |
"""


def shout(texts, _):
    return [text.upper() for text in texts]


def structure(document):
    tokens = MarkdownIt("commonmark").enable("table").parse(document)
    return [(each.type, "" if each.type == "inline" else each.content) for each in tokens]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_the_prose_changes(end):
    assert rewrite_prose(DOCUMENT.replace("\n", end), shout) == SHOUTED.replace("\n", end)


def test_a_model_reads_whole_sentences_and_is_told_their_lines():
    asked = {}
    rewrite_prose(DOCUMENT, lambda texts, lines: asked.update(zip(texts, lines, strict=True)) or texts)
    assert asked["A paragraph that is wrapped, with X1, stress and X2."] == 7
    assert rewrite_prose("我们今天\n不出门。\n", shout) == "我们今天不出门。\n"


def test_code_and_links_outlast_a_model_that_drops_their_names():
    assert (
        rewrite_prose(DOCUMENT, lambda texts, _: [re.sub(r"X\d", "", each).upper() for each in texts])
        == SHOUTED
    )


@pytest.mark.parametrize("name", ["README.md", "README.zh.md", "docs/classify.md"])
def test_real_pages_keep_their_structure(name):
    page = (Path(__file__).parents[2] / name).read_text("utf-8")
    shouted = rewrite_prose(page, shout)
    assert structure(shouted) == structure(page)
    for pattern in (r"`[^`\n]+`", r"\]\([^)]*\)"):
        assert re.findall(pattern, shouted) == re.findall(pattern, page)
    assert shouted != page


def test_the_command_translates_markdown_as_a_document(command):
    make(Path("t5"), "T5", "ForConditionalGeneration")
    Path("a.md").write_text(text := "# a b\n\n- c\n  d\n\n```\nkept\n```\n")
    Path("a.txt").write_text(text)
    pipe = nf.load("t5")
    title, item = (" ".join(each.split()) for each in pipe.predict(["a b", "c d"], max_new_tokens=3))
    expected = f"# {title or 'a b'}\n\n- {item or 'c d'}\n\n```\nkept\n```\n"
    assert command("predict t5 a.md --max-new-tokens 3").output == expected
    assert command("predict t5 a.txt --max-new-tokens 3 --document --out b.md").status == 0
    assert (
        Path("b.md").read_text("utf-8")
        == expected
        == pipe.predict([text], document=True, max_new_tokens=3)[0]
    )
    assert command("predict t5 a.md --max-new-tokens 3 --no-document").output.count("\n") == text.count("\n")
