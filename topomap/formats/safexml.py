"""Reads XML within limits, and without entities."""

import codecs
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from topomap.model.errors import FormatError

SIZE_LIMIT = 32 << 20
DEPTH_LIMIT = 100
ELEMENT_LIMIT = 200_000


def is_xml(data: bytes) -> bool:
    """Return whether a file starts as XML does, in UTF-8 or UTF-16."""
    return _trimmed(data).startswith(
        (b"<", codecs.BOM_UTF16_LE + b"<", codecs.BOM_UTF16_BE + b"\0<")
    )


def _trimmed(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8).lstrip()


def parse_xml(data: bytes, name: str) -> Element:
    """Return a document's root element. Raises FormatError, which calls the file `name`."""
    if len(data) > SIZE_LIMIT:
        raise FormatError(f"{name} is past the limit of {SIZE_LIMIT >> 20} MiB for XML")
    builder = TreeBuilder()
    depth = count = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, count
        depth += 1
        count += 1
        if depth > DEPTH_LIMIT:
            raise FormatError(f"{name} is nested past the depth limit of {DEPTH_LIMIT}")
        if count > ELEMENT_LIMIT:
            raise FormatError(f"{name} is past the limit of {ELEMENT_LIMIT:,} elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(_name: str, _system: str | None, _public: str | None, has_definitions: int) -> None:
        if has_definitions:
            raise FormatError(f"{name} has entity or other DTD definitions, which are refused")

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = doctype
    try:
        parser.Parse(_trimmed(data), True)
    except FormatError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise FormatError(f"{name} is truncated or not well-formed XML: {error}") from None
    return builder.close()
