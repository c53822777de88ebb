"""Decode audio files into blocks of samples, and encode blocks into files."""
