"""The checksum of Ogg pages, MPEG tables and FLAC frame headers."""

CRC32_POLYNOMIAL = 0x104C11DB7


def compute_crc(data: bytes | bytearray, polynomial: int) -> int:
    """Return the unreflected CRC with initial value 0. `polynomial` includes its highest term."""
    width, crc = polynomial.bit_length() - 1, 0
    for byte in data:
        crc ^= byte << width - 8
        for _ in range(8):
            crc = crc << 1 ^ (polynomial if crc >> width - 1 else 0)
    return crc
