"""Identify a format from the first bytes of a file, without a decoder."""

import re
from collections.abc import Sequence

import numpy as np

SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "WAV": rb"(?:RIFF|RIFX|RF64|BW64)....WAVE",
        "W64": rb"riff\x2e\x91\xcf\x11\xa5\xd6\x28\xdb",
        "AIFF": rb"FORM....AIF[FC]",
        "SVX": rb"FORM....(?:8SVX|16SV)",
        "CAF": rb"caff\0\x01\0\0",
        "AU": rb"\.snd\0\0",
        "SPHERE": rb"NIST_1A\n",
        "FLAC": rb"fLaC[\0\x80]\0\0\x22",
        "Ogg": rb"OggS\0[\x02\x06]",
        "MP4": rb"\0\0\0.ftyp|\0\0\0\x08wide|....(?:moov|mdat)",
        "Matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",
        "ASF": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        "AVI": rb"RIFF....AVI ",
        "FLV": rb"FLV\x01.\0\0\0\x09",
        "MXF": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
        "MPEG-PS": rb"\0\0\x01\xba",
        "AMR": rb"#!AMR(?:-WB)?\n",
        "TTA": rb"TTA1\x01\0",
        "WavPack": rb"wvpk....[\x02-\x10]\x04",
        "APE": rb"MAC .\x0f",
        "Shorten": rb"ajkg[\x01-\x03]",
        "VOC": rb"Creative Voice",
        "ID3-tagged audio": rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}",
    }.items()
}
SIGNATURE_BYTES = 16
"""Every signature fits in this many bytes."""
UNAMBIGUOUS_PREFIXES = (
    b"RIFF",
    b"RF64",
    b"riff",
    b"FORM",
    b"caff",
    b"NIST",
    b"fLaC",
    b"OggS",
    b"FLV\1",
    b"\x1a\x45\xdf\xa3",
    b"\x30\x26\xb2\x75",
    b"ID3\3",
    b"ID3\4",
    b"G\x40\x11\x10",
)
"""The first bytes of the signatures that are too long to occur in another format's samples by chance."""
SYNC_WORD = re.compile(
    rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]|\x0b\x77|\x7f\xfe\x80\x01|(?:....)?G\x40[\0\x11]", re.DOTALL
)
"""The start of MP3, ADTS, AC-3, DTS or MPEG-TS. Other data can match too, so a probe must confirm it."""
TRANSPORT_PACKETS = re.compile(rb"G(?:.{187}G){3}|G(?:.{191}G){3}", re.DOTALL)


def detect_format(head: bytes) -> str | None:
    """Return the key of the signature that `head` starts with."""
    return next((name for name, signature in SIGNATURES.items() if signature.match(head)), None)


def find_prefixes(data: bytes, prefixes: Sequence[bytes]) -> list[int]:
    """Return the offsets at which one of the 4-byte `prefixes` or an MP4 `ftyp` box starts."""
    words = np.ndarray(max(len(data) - 3, 0), "<u4", data, strides=1).copy()  # one at every byte offset
    offsets = np.flatnonzero(np.isin(words, np.frombuffer(b"".join([*prefixes, b"ftyp"]), "<u4"))).tolist()
    offsets = [offset - 4 if data.startswith(b"ftyp", offset) else offset for offset in offsets]
    return sorted(offset for offset in offsets if offset >= 0)


def get_id3_size(head: bytes) -> int:
    """Return the byte count of the ID3v2 tag that `head` starts with, or 0 if there is none."""
    if not head.startswith(b"ID3") or len(head) < 10:
        return 0
    footer_size = 10 if head[5] & 0x10 else 0
    return 10 + sum(byte << 7 * index for index, byte in enumerate(head[9:5:-1])) + footer_size
