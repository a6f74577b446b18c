"""`Task.encode`: the ids that a model reads, and where each lies in the caller's text."""

from dataclasses import replace

import pytest

from tests.pipeline.untrained import untrained


def spelled(task, example):
    inputs, offsets, _ = task.encode(example)
    assert len(offsets) == len(inputs)
    return "|".join(example[start:end] for start, end in offsets if start < end)


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [("mlm", "I [MASK].", "I|[MASK]|."), ("translate", "  I. ", "I|."), ("lm", "I.", "I|.")],
)
def test_offsets_point_into_the_text_as_it_was_given(name, text, parts):
    assert spelled(untrained(name).task, text) == parts


def test_a_prefix_has_ids_but_no_characters():
    task = untrained("translate").task
    prefixed = replace(task, prefix="we ")
    assert prefixed.encode("I.").inputs == task.encode("we I.").inputs
    assert spelled(prefixed, "I.") == "I|."


def test_each_text_of_a_pair_counts_its_own_characters():
    inputs, offsets, second = untrained("classify").task.encode(("I", " ."))
    assert offsets == [(0, 0), (0, 1), (0, 0), (1, 2), (0, 0)]
    assert inputs.second == second == 3
