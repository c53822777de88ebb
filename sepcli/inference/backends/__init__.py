"""One backend per way of running a network over a recording: chunked, stateful and audio-visual."""

from typing import Protocol

from sepcli.dsp.blocks import Blocks
from sepcli.inference.recording import Recording


class Backend(Protocol):
    def separate(self, mixture: Blocks, recording: Recording, *, read_ahead: bool) -> Blocks:
        """Map (samples,) blocks at the model's rate to (streams, samples) blocks at the mixture's level.

        With `read_ahead`, later input may be read and processed in parallel, which adds latency.
        A backend may be called from many threads at once.
        """
