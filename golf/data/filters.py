"""What keeps a document out of the training split."""

import hashlib
import string
import zlib

MAX_COMPRESSION = 5  # Prose shrinks by a factor of about 2, and source code by 3 to 4.
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())


def fingerprint(document: bytes) -> bytes:
    """Equal for documents that differ only in ASCII white space and letter case."""
    return hashlib.sha256(document.translate(_LOWER, b" \t\n\r\f\v")).digest()[:16]


def is_repetitive(document: bytes) -> bool:
    return len(document) > MAX_COMPRESSION * len(zlib.compress(document, 1))
