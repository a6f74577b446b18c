"""Subtitles in SubRip and WebVTT, from segments that each have a `start`, an `end` and a `text`."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

Segments = Sequence[Mapping[str, Any]]


def subrip(segments: Segments) -> str:
    cues = [f"{_times(each, ',')}\n{_one_line(each['text'])}\n\n" for each in segments]
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def webvtt(segments: Segments) -> str:
    cues = [f"{_times(each, '.')}\n{html.escape(_one_line(each['text']), False)}\n\n" for each in segments]
    return "WEBVTT\n\n" + "".join(cues)


def _times(segment: Mapping[str, Any], point: str) -> str:
    return " --> ".join(clock(segment[side]).replace(".", point) for side in ("start", "end"))


def clock(seconds: float) -> str:
    """As 01:02:03.456."""
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _one_line(text: str) -> str:
    """A blank line would end a cue, and an arrow begin one."""
    return " ".join(text.split()).replace("-->", "->")
