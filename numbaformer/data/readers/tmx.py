"""TMX translation memories: a column for each language, the source's first."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from numbaformer.data.readers.base import Format, Source
from numbaformer.data.table import Table, tabulate
from numbaformer.errors import InputError

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original document's markup, and no text


def read(source: Source) -> Table:
    return tabulate(source.name, enumerate(_units(source), 1))


def _units(source: Source) -> Iterator[dict[str, str]]:
    first = ""
    for element in _elements(source):
        if _name(element) == "header":
            first = element.get("srclang", "").lower()
        elif _name(element) == "tu":
            texts = {
                (variant.get(_LANGUAGE) or variant.get("lang", "")).lower(): _text(segment)
                for variant in element
                for segment in variant
                if _name(segment) == "seg"
            }
            yield dict(sorted(texts.items(), key=lambda item: (item[0] != first, item[0][:2] != first[:2])))
            element.clear()


def _elements(source: Source) -> Iterator[Element]:
    """Each as it ends."""
    parser: XMLPullParser[Element] = XMLPullParser(["end"])
    try:
        for block in source.text():
            if "<!ENTITY" in block:
                raise InputError(f"{source.name} declares XML entities, which TMX does not allow")
            parser.feed(block)
            yield from (event[-1] for event in parser.read_events() if isinstance(event[-1], Element))
        parser.close()
    except ParseError as error:
        raise InputError(f"{source.name} is not valid XML: {error}") from None


def _text(segment: Element) -> str:
    for element in segment.iter():
        if _name(element) in _CODES:
            element.text, element[:] = "", []
    return "".join(segment.itertext())


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


FORMAT = Format((".tmx",), read)
