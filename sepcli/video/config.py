"""Every threshold of face tracking."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FaceTrackingConfig:
    # From frame to frame
    context_change_threshold: float = 0.14
    skin_change_threshold: float = 0.055
    """A shot change moves both descriptors by more than these distances. Head motion or a change of exposure
    moves only the context descriptor, and a landmark error only the skin descriptor."""
    still_mouth_threshold: float = 0.12
    """A mesh is reused while the mouth crop's RMS change is below this fraction of its standard deviation,"""
    max_reuse_frames: int = 4
    """for at most this many frames."""

    # From tracklet to tracklet, in log odds that both show one person
    appearance_weights: tuple[float, ...] = (3.0, 1.4, 1.0, 1.0)
    """The log odds fall by these per factor e in the distances of hair, hairline, clothes, texture."""
    neutral_distances: tuple[float, ...] = (0.135, 0.165, 0.35, 0.06)
    """The distances at which each of the four adds 0 to the log odds."""
    position_bonus: float = 1.5
    """Added if a face reappears at the position and size at which it was last seen,"""
    scene_bonus: float = 2.5
    """and this as well if its surroundings correlate by 1, falling to 0 at `min_scene_correlation`."""
    min_scene_correlation: float = 0.5
    link_threshold: float = 3.5
    """Tracklets with a higher score are linked without regard to voice,"""
    max_link_distance: float = 1.15
    """unless one of the four distances exceeds this multiple of its neutral value."""
    min_seed_seconds: float = 0.3
    """A shorter tracklet may join a track, but starts none."""
    min_track_seconds: float = 1.0
    """A shorter track is discarded."""
