"""Compresses bytes into text that any store can keep."""

import base64
import zlib


def pack(data: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Raises ValueError if the text is damaged."""
    try:
        return zlib.decompress(base64.b64decode(text))
    except (zlib.error, TypeError) as error:
        raise ValueError(error) from None
