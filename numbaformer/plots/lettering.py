"""Users' text in a picture: as it was typed, and in a font that has its characters."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

log = logging.getLogger(__name__)

_BUNDLED = "DejaVu Sans"  # it comes with matplotlib, and has no Chinese
_ADVICE = (
    "Install one, and draw again. https://fonts.google.com/noto has every script; for a CJK font on Linux, "
    "run `apt install fonts-noto-cjk` or `dnf install google-noto-sans-cjk-fonts`."
)


class Lettering:
    """Finds fonts for some texts. Draw `lettering.spell(text)` with the keywords in `lettering.style`."""

    def __init__(self, texts: Iterable[str]) -> None:
        families, self._missing = [_BUNDLED], {c for text in texts for c in text if c.isprintable()}
        self._missing -= self._held_by(font_manager.findfont(_BUNDLED))
        # The disk is searched because matplotlib's own list lacks fonts installed after its first use.
        for path in sorted(font_manager.findSystemFonts(), key=_preference) if self._missing else ():
            with suppress(OSError, RuntimeError):  # a file that FreeType or matplotlib cannot use
                if self._missing and (held := self._held_by(path)):
                    name = FT2Font(path).family_name
                    if name not in font_manager.get_font_names():
                        font_manager.fontManager.addfont(path)
                    simplified = name.replace("CJK JP", "CJK SC")  # Noto's file opens at its Japanese face
                    families.append(simplified if simplified in font_manager.get_font_names() else name)
                    self._missing -= held
        if self._missing:
            some = " ".join(sorted(self._missing)[:8]) + (" …" if len(self._missing) > 8 else "")
            log.warning(f"No installed font has {some}, so the picture shows code points instead. {_ADVICE}")
        self.style: dict[str, Any] = {"fontfamily": families, "parse_math": False, "usetex": False}

    def spell(self, text: str) -> str:
        """The text, with a stand-in for whatever could not be seen."""
        if not text.strip(" "):
            return "␣" * len(text)
        return "".join(map(self._visible, text))

    def _visible(self, character: str) -> str:
        if character in self._missing:
            return f"<{ord(character):X}>"
        return character if character.isprintable() else repr(character)[1:-1]

    def _held_by(self, path: str) -> set[str]:
        font = FT2Font(path)
        return {c for c in self._missing if font.scalable and font.get_char_index(ord(c))}


def _preference(path: str) -> tuple[bool | str, ...]:
    """Plain faces first, and last the font that draws a box for every character."""
    name = Path(path).name.lower()
    styled = any(style in name for style in ("bold", "italic", "oblique", "light", "thin", "black", "medium"))
    return "lastresort" in name, styled, "cjk" not in name, "serif" in name, path
