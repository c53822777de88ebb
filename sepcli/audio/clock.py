"""Map a container's timestamps to the output timeline, which audio and video share."""

MIN_GAP_SECONDS = 0.1
"""A smaller difference between a timestamp and the sample count is jitter."""
START_TOLERANCE_SECONDS = 0.002
"""Matroska and FLV round timestamps to milliseconds."""
DISCONTINUITY_SECONDS = 10.0
MAX_GAP_SECONDS = 3600.0


class AudioClock:
    """Positions audio frames so that gaps become silence and no sample is dropped.

    Output time is timestamp + offset. Time zero is the earlier of the first sample and `video_start`.
    A timestamp that goes back, or ahead by more than `max_gap_seconds`, starts a new offset.
    """

    def __init__(self, video_start: float | None, max_gap_seconds: float) -> None:
        self.video_start, self.max_gap_seconds = video_start, max_gap_seconds
        self.offsets: list[float] = []
        self.elapsed_seconds = 0.0
        self.gap_seconds = 0.0
        """The silence inserted after the first frame."""

    def add_frame(self, timestamp: float | None, duration: float) -> float:
        """Return the seconds of silence to insert before a frame. No timestamp means no gap."""
        gap = 0.0
        if timestamp is not None and not self.offsets:
            if self.video_start is not None:
                delay = timestamp - self.elapsed_seconds - self.video_start
                gap = delay if START_TOLERANCE_SECONDS < delay <= MAX_GAP_SECONDS else 0.0
            self.offsets.append(self.elapsed_seconds + gap - timestamp)
        elif timestamp is not None:
            delay = timestamp + self.offsets[-1] - self.elapsed_seconds
            if MIN_GAP_SECONDS < delay <= self.max_gap_seconds:
                gap = delay
                self.gap_seconds += gap
            elif abs(delay) > MIN_GAP_SECONDS:
                self.offsets.append(self.elapsed_seconds - timestamp)
        self.elapsed_seconds += gap + duration
        return gap
