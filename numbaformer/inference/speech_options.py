"""The options of turning speech into text."""

from dataclasses import dataclass

from numbaformer.options import FLAG, TEXT, Options, option


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(Options):
    language: str | None = option(
        TEXT,
        None,
        "The language that is spoken, such as en or zh; or auto. [default: found by listening]",
        "CODE",
    )
    prompt: str | None = option(
        TEXT,
        None,
        "A text whose spelling of names, and script, a transcript follows. [default: none]",
        "TEXT",
    )
    to_english: bool = option(FLAG, False, "Translate the speech into English. [default: off]")
    skip_silence: bool = option(FLAG, True, "Write nothing for silence and noise. [default: on]")
    timestamps: bool = option(
        FLAG, True, "Time each phrase, and not only each window, wherever segments are given. [default: on]"
    )


OPTIONS = SpeechOptions
