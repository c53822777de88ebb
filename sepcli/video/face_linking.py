"""Link tracklets into face tracks by appearance and position. Co-occurring faces are never linked."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import combinations
from operator import attrgetter

import numpy as np

from sepcli.video.appearance import APPEARANCE_SIZE, compare_appearances
from sepcli.video.config import FaceTrackingConfig
from sepcli.video.face_tracking import Tracklet
from sepcli.video.frames import FPS
from sepcli.video.landmarks import RotatedSquare

POSITION_DEVIATION, LOG_SIZE_DEVIATION = 0.8, 0.35
"""The typical displacement, in box sides, and change of size of a stationary person's face."""


class FaceTrack:
    """Tracklets that show one person, and so do not overlap in time."""

    def __init__(self, tracklets: Iterable[Tracklet]) -> None:
        self.tracklets: list[Tracklet] = []
        """Sorted by start."""
        self.frame_count = 0
        self._appearance_sum, self._appearance_count = np.zeros(APPEARANCE_SIZE, np.float32), 0
        for tracklet in tracklets:
            self.add_tracklet(tracklet)

    @property
    def appearance(self) -> np.ndarray:
        return self._appearance_sum / self._appearance_count

    @property
    def mean_x(self) -> float:
        return sum(tracklet.x_sum for tracklet in self.tracklets) / self.frame_count

    def add_tracklet(self, tracklet: Tracklet) -> None:
        insort(self.tracklets, tracklet, key=attrgetter("start"))
        self.frame_count += tracklet.frame_count
        self._appearance_sum += tracklet.appearance_sum
        self._appearance_count += tracklet.appearance_count

    def find_tracklets(self, start: int, end: int) -> list[Tracklet]:
        """Return the tracklets that have a frame in `range(start, end)`."""
        first = bisect_right(self.tracklets, start, key=attrgetter("end"))
        return self.tracklets[first : bisect_left(self.tracklets, end, key=attrgetter("start"))]

    def compare_position(self, tracklet: Tracklet) -> float:
        """Return from 0 to 1 how well `tracklet` continues its nearest neighbour in time in this track."""
        index = bisect_left(self.tracklets, tracklet.start, key=attrgetter("start"))
        neighbour = min(
            self.tracklets[max(index - 1, 0) : index + 1],
            key=lambda other: max(other.start - tracklet.end, tracklet.start - other.end),
        )
        earlier, later = sorted((neighbour, tracklet), key=attrgetter("start"))
        return _compare_boxes(earlier.last_box, later.first_box)


def link_tracklets(tracklets: Sequence[Tracklet], config: FaceTrackingConfig) -> list[FaceTrack]:
    """Add each tracklet to the track with the best score. The longest, and most reliable, go first."""
    tracks: list[FaceTrack] = []
    appearances = np.zeros((0, APPEARANCE_SIZE), np.float32)
    for tracklet in sorted(tracklets, key=attrgetter("frame_count"), reverse=True):
        candidate = FaceTrack([tracklet])
        appearance_scores, distances, correlations = compare_appearances(
            candidate.appearance, appearances, config
        )
        can_link = appearance_scores > config.link_threshold - config.position_bonus - config.scene_bonus
        can_link &= distances <= config.max_link_distance
        scores = (
            (
                appearance_scores[index]
                + _score_position(candidate, tracks[index], correlations[index], config),
                index,
            )
            for index in np.flatnonzero(can_link)
        )
        score, index = max(scores, default=(-np.inf, -1))
        if score > config.link_threshold:
            tracks[index].add_tracklet(tracklet)
            appearances[index] = tracks[index].appearance
        elif not tracks or tracklet.frame_count >= config.min_seed_seconds * FPS:
            tracks.append(candidate)
            appearances = np.vstack([appearances, candidate.appearance])
    return tracks


def compute_link_scores(tracks: Sequence[FaceTrack], config: FaceTrackingConfig) -> np.ndarray:
    """Return the (tracks, tracks) log odds of one person: -inf for overlapping tracks and the diagonal."""
    scores = np.full((len(tracks), len(tracks)), -np.inf)
    for first, second in combinations(range(len(tracks)), 2):
        shorter, longer = sorted((tracks[first], tracks[second]), key=attrgetter("frame_count"))
        (score,), _, (correlation,) = compare_appearances(shorter.appearance, longer.appearance[None], config)
        scores[first, second] = scores[second, first] = score + _score_position(
            shorter, longer, correlation, config
        )
    return scores


def _score_position(
    track: FaceTrack, other: FaceTrack, scene_correlation: float, config: FaceTrackingConfig
) -> float:
    if any(other.find_tracklets(tracklet.start, tracklet.end) for tracklet in track.tracklets):
        return -np.inf
    bonus = np.interp(scene_correlation, (config.min_scene_correlation, 1), (0, config.scene_bonus))
    return float(
        np.mean([other.compare_position(tracklet) for tracklet in track.tracklets])
        * (config.position_bonus + bonus)
    )


def _compare_boxes(box: RotatedSquare, other: RotatedSquare) -> float:
    displacement = abs(box.centre - other.centre) / abs(box.x_axis * other.x_axis) ** 0.5
    log_size_ratio = np.log(abs(box.x_axis / other.x_axis))
    return float(
        np.exp(
            -0.5 * np.square([displacement / POSITION_DEVIATION, log_size_ratio / LOG_SIZE_DEVIATION]).sum()
        )
    )
