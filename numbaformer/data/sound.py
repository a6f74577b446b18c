"""From any audio or video file to mono samples at 16 kHz, a block at a time. FFmpeg decodes, through PyAV."""

import io
import os
import wave
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from numbaformer.data.media import FileError, Media
from numbaformer.errors import InputError

Samples = NDArray[np.float32]

RATE = 16_000  # samples a second
FULL_SCALE = 32767  # of a sample in 16 bits
MOST_SECONDS_IN_BYTES = 4 * 3600  # of a file that comes as bytes: a small upload can hold days of silence

# Formats that hold their own sound. A playlist would have FFmpeg open the files and addresses that it names.
_CONTAINERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,avi,flv,mpeg,mpegts,ac3,eac3,ape,wv"
_SUFFIXES = ".wav .mp3 .flac .m4a .ogg .opus .oga .aac .aif .aiff .caf .au .amr .wma .ac3 .ape .wv .mka .mpga"
_SUFFIXES += " .mp4 .m4v .mov .mkv .webm .avi .flv .wmv .mpg .mpeg .3gp"
_LEAST_RATE, _MOST_RATE = 1000, 768_000
_BLOCK = 1 << 16  # samples that are resampled at once
_PADDING = 0.5  # seconds
_LOUDEST = 1e6  # of a float's sample. Its square is then far from overflowing


def _is_in_memory(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Mapping) and "array" in value)


RECORDINGS = Media(
    "recording",
    tuple(_SUFFIXES.split()),
    "audio|sound|speech|wav|clip|recording|音频|录音",
    ("wavs", "clips", "audio"),
    _is_in_memory,
)


class Recording:
    """From a path, a file's bytes, an array at 16 kHz, or a mapping of an `array` and its `sampling_rate`."""

    def __init__(self, source: Any, name: str) -> None:
        """`name` is what messages call it, unless it has a name of its own."""
        self._source = source
        self.name = source if isinstance(source, str) else getattr(source, "name", name)
        self.samples = 0  # that have been given so far
        self.stated_seconds: float | None = None  # by the file, once it is open
        self.damaged_at: float | None = None  # the time of the first part that could not be decoded

    @property
    def missing_seconds(self) -> float:
        """Once it has been read: how far it fell short of its stated length, beyond any padding."""
        missing = (self.stated_seconds or 0) - self.samples / RATE
        return missing if missing > _PADDING else 0.0

    def whole(self, most_seconds: float) -> Samples | None:
        """None if it is longer than that."""
        blocks = []
        for block in self.blocks():
            if self.samples > most_seconds * RATE:
                return None
            blocks.append(block)
        return np.concatenate(blocks)

    def blocks(self) -> Iterator[Samples]:
        for block in self._from_array() if _is_in_memory(self._source) else self._from_file():
            if not (abs(block) <= _LOUDEST).all():
                raise FileError(f"{self.name} has samples that are not numbers, or are far too large")
            self.samples += len(block)
            seconds = max(self.samples / RATE, self.stated_seconds or 0)
            if isinstance(self._source, bytes) and seconds > MOST_SECONDS_IN_BYTES:
                raise FileError(f"{self.name} is over the limit of {MOST_SECONDS_IN_BYTES // 3600} hours")
            yield block
        if not self.samples:
            raise FileError(f"{self.name} holds no sound")

    def _from_array(self) -> Iterator[Samples]:
        given = self._source if isinstance(self._source, Mapping) else {"array": self._source}
        array, rate = np.asarray(given["array"]), given.get("sampling_rate", RATE)
        if array.ndim != 1 or not (array.dtype.kind == "f" or array.dtype == np.int16):
            raise FileError(f"{self.name} is {array.dtype} {array.shape}, not one channel of floats or int16")
        self._check_rate(rate)
        self.stated_seconds = len(array) / rate
        scale = np.float32(1 if array.dtype.kind == "f" else 1 / 32768)
        blocks = (array[i : i + _BLOCK].astype(np.float32) * scale for i in range(0, len(array), _BLOCK))
        return _resampled((block, int(rate)) for block in blocks)

    def _from_file(self) -> Iterator[Samples]:
        av = pyav()
        with self._open() as file:
            is_cut_off = _is_cut_off_wav(file)
            try:
                options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
                container = av.open(file, container_options=options)
            except (av.FFmpegError, OSError):
                raise FileError(f"{self.name} is damaged, or is not an audio or video file") from None
            with container:
                if not container.streams.audio:
                    raise FileError(f"{self.name} has no sound track")
                self.stated_seconds = _stated_seconds(container)
                yield from _resampled(self._mono(self._decoded(container)))
        if is_cut_off and self.damaged_at is None:
            self.damaged_at = self.samples / RATE
        if self.damaged_at is not None and not self.samples:
            raise FileError(f"{self.name} is damaged: none of its sound can be decoded")

    def _open(self) -> IO[bytes]:
        """FFmpeg gets an open file, and so never takes a name for an address."""
        source = self._source
        if source == b"" or (
            isinstance(source, str) and os.path.isfile(source) and not os.stat(source).st_size
        ):
            raise FileError(f"{self.name} is empty")
        try:
            return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read {self.name}: {getattr(error, 'strerror', error)}") from None

    def _decoded(self, container: Any) -> Iterator[Any]:
        """The frames of the first sound track. A damaged packet is passed over, and noted."""
        failures = pyav().FFmpegError, OSError
        seconds = 0.0

        def note_damage() -> None:
            self.damaged_at = seconds if self.damaged_at is None else self.damaged_at

        try:
            for packet in container.demux(container.streams.audio[0]):
                try:
                    frames = packet.decode()
                except failures:
                    note_damage()
                    continue
                for frame in frames:
                    self._check_rate(frame.sample_rate)
                    seconds += frame.samples / frame.sample_rate
                    yield frame
        except failures:
            note_damage()

    def _mono(self, frames: Iterator[Any]) -> Iterator[tuple[Samples, int]]:
        """Blocks of the channels' mean, each with its rate. A stream may change its format on the way."""
        converter, kind = None, None
        for frame in frames:
            if (own := (frame.format.name, frame.layout.name, frame.sample_rate)) != kind:
                yield from map(_mean_of_channels, converter.resample(None) if converter else ())
                converter, kind = pyav().AudioResampler("fltp", frame_size=_BLOCK), own
            frame.pts = None
            yield from map(_mean_of_channels, converter.resample(frame) if converter else ())
        yield from map(_mean_of_channels, converter.resample(None) if converter else ())

    def _check_rate(self, rate: Any) -> None:
        if not isinstance(rate, Integral) or not _LEAST_RATE <= int(rate) <= _MOST_RATE:
            raise FileError(f"{self.name} has a sampling rate of {rate!r:.20}, which is not supported")


def stored(samples: Samples) -> NDArray[np.int16]:
    """In 16 bits. What is too loud for them is made quieter."""
    scale = FULL_SCALE / max(1.0, float(abs(samples).max()))
    return np.asarray(np.rint(samples * scale), np.int16)


def write_wav(path: Path, samples: Samples) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(stored(samples).tobytes())


def _is_cut_off_wav(file: IO[bytes]) -> bool:
    """FFmpeg would read what is left without a word. A WAV that was streamed states a huge size."""
    if not file.seekable():
        return False
    opening, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(0)
    return opening[:4] == b"RIFF" and size < int.from_bytes(opening[4:], "little") < 0x7FFF0000


def _stated_seconds(container: Any) -> float | None:
    """The whole file's length counts only if it has no pictures, which may outlast the sound."""
    track = container.streams.audio[0]
    if track.duration:
        return float(track.duration * track.time_base)
    if container.duration and len(container.streams) == 1:
        return float(container.duration / pyav().time_base)
    return None


def _mean_of_channels(frame: Any) -> tuple[Samples, int]:
    channels = [np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes]
    return np.mean(channels, 0, dtype=np.float32), frame.sample_rate


def _resampled(blocks: Iterator[tuple[Samples, int]]) -> Iterator[Samples]:
    resampler, last_rate = None, RATE

    def through(frame: Any) -> list[Samples]:
        """None flushes it."""
        return [each.to_ndarray()[0] for each in resampler.resample(frame)] if resampler else []

    for block, rate in blocks:
        if rate != last_rate:
            yield from through(None)
            resampler, last_rate = pyav().AudioResampler("flt", "mono", RATE), rate
        if resampler is None:
            yield block
            continue
        frame = pyav().AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = rate
        yield from through(frame)
    yield from through(None)


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise InputError('sound needs PyAV: pip install "numbaformer[audio]"') from None
    return av
