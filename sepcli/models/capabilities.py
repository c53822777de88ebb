"""What a network can do, as its config declares it. Importing this module does not import torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    stream_counts: tuple[int, ...] = ()
    """The numbers of output streams that a separator supports, ascending. Empty for a speaker encoder."""
    embedding_size: int = 0
    """The dimension of a speaker encoder's output. 0 for a separator."""
    is_causal: bool = False
    """No frame depends on a later one, so a `FramedSeparator` can process a stream block by block."""
    needs_video: bool = False
    """The network also takes visual features, and returns its streams in the order of the faces."""
    refiner_kind: Literal["offline", "causal"] | None = None
    """The class of a `MaskingSeparator`'s refiner, if it has one."""
    has_learned_stft_mask: bool = False
    """The network is a `Denoiser`, whose mask can be trained directly and computed in fixed point."""
    required_sample_rate: int | None = None
    """In Hz, if the architecture works at one sample rate only."""

    @property
    def max_stream_count(self) -> int:
        return max(self.stream_counts, default=0)

    def choose_stream_count(self, speaker_count: int) -> int:
        """Return the lowest supported count that is at least `speaker_count`, or else the highest."""
        return next((count for count in self.stream_counts if count >= speaker_count), self.max_stream_count)
