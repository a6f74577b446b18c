"""What the command line and the server ask of a task that writes down speech."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rich import progress
from rich.console import Console

from numbaformer.data.sound import RECORDINGS, Recording
from numbaformer.tasks.base import Prediction, View
from numbaformer.tasks.common.files import FileTask, OutFormat
from numbaformer.text.subtitles import clock, subrip, webvtt


def _as_json(results: Sequence[Prediction]) -> str:
    return json.dumps(results[0] if len(results) == 1 else results, ensure_ascii=False, indent=1) + "\n"


_FORMATS = {
    ".srt": OutFormat(lambda results: subrip(results[0]["segments"]), holds_one=True),
    ".vtt": OutFormat(lambda results: webvtt(results[0]["segments"]), holds_one=True),
    ".txt": OutFormat(lambda results: "".join(f"{each['prediction'] or ''}\n" for each in results)),
    ".json": OutFormat(_as_json),
}


@dataclass(frozen=True)
class ListeningTask(FileTask):
    """It takes the `SpeechOptions`. A result has a `language`, a `duration` and `segments`."""

    media, out_formats = RECORDINGS, _FORMATS
    out_columns = "prediction", "confidence", "language"
    view = View("transcript")


class Progress:
    """A bar on standard error, if that is a terminal. Each recording has an equal share of it."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._numbers = {recording: number for number, recording in enumerate(recordings)}
        text = progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(
            *(progress.BarColumn(bar_width=20), progress.TimeRemainingColumn(), text),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("listening", total=len(recordings))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def update(self, recording: Recording, seconds: float) -> None:
        """All is done up to this time in this recording."""
        share = min(1.0, seconds / recording.stated_seconds) if recording.stated_seconds else 0.0
        description = f"{clock(seconds)[:-4]} of {recording.name}"
        self._bar.update(self._task, completed=self._numbers[recording] + share, description=description)
        self._bar.start()

    def hide(self) -> None:
        """Until the next update."""
        if not self._bar.disable:
            self._bar.stop()
