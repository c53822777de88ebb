"""Score diarization on cached features. Per-frame products stand in for audio, so cross-fades are ignored."""

from collections import defaultdict

import numpy as np
from scipy.optimize import linear_sum_assignment

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import assign_speakers
from sepcli.diarization.clustering import SpeakerBounds
from sepcli.diarization.frame_assignment import assign_frames
from sepcli.diarization.frames import FRAME_SECONDS
from sepcli.diarization.speakers import TrackLabels, label_by_voice
from sepcli.diarization.turns import find_turns


def compute_track_si_snr(features, frame_tracks, track_count):
    """(tracks, references)"""
    masks = (frame_tracks == np.arange(track_count)[:, None, None]).astype(np.float32)
    products = masks.reshape(track_count, -1) @ features.reference_products.transpose(0, 2, 1).reshape(
        frame_tracks.size, -1
    )
    row_energies = ((frame_tracks[:, None] == frame_tracks) * features.row_products).sum(1, dtype=float)
    energies = np.bincount(frame_tracks.ravel() + 1, row_energies.ravel(), track_count + 1)[1:]
    explained = products**2 / (np.outer(energies, features.reference_energies) + 1e-30)
    return 10 * np.log10(explained.clip(1e-4) / (1 - explained).clip(1e-6))


def rasterize_turns(speaker_turns, frame_count):
    times = (np.arange(frame_count) + 0.5) * FRAME_SECONDS
    masks = [
        np.searchsorted(np.sort(starts), times) > np.searchsorted(np.sort(ends), times)
        for starts, ends in (np.reshape(turns, (-1, 2)).T for turns in speaker_turns)
    ]
    return np.reshape(masks, (-1, frame_count)).astype(np.float32)


def find_true_labels(features, activity):
    """(segments, streams): the speaker of each observation, by the references or else by the RTTM."""
    if features.example.reference_paths:
        affinity = features.reference_products[:-1]
    else:
        affinity = activity.is_speech[:, None] * rasterize_turns(
            features.turns.values(), activity.is_speech.shape[1]
        )
    starts = activity.frame_counts.cumsum() - activity.frame_counts
    return np.where(activity.is_active, np.add.reduceat(affinity, starts, 2).argmax(1).T, -1)


def label_speakers(features, activity, bounds, config, oracle):
    """`oracle` replaces one stage: "clustering" by the true centroids, or "embedding" by one-hot vectors."""
    if oracle:
        labels = find_true_labels(features, activity)
        one_hot = (labels[..., None] == np.unique(labels[labels >= 0])).astype(np.float32)
        if oracle == "clustering":
            centroids = np.einsum("ns,nsk,nse->ke", activity.speech_seconds, one_hot, activity.embeddings)
            return TrackLabels(assign_speakers(activity, centroids, config), len(centroids))
        activity.embeddings = one_hot
    return label_by_voice(activity, bounds, activity.embeddings[0, :0], config)


def score_example(features, config, with_voices, oracle=None):
    example, activity, scores = features.example, SpeechActivity(features.segments, config), {}
    bounds = (
        SpeakerBounds(example.known_count, example.known_count) if example.known_count else SpeakerBounds()
    )
    config = config.adapt_to_recording(activity.is_speech.shape[1] * FRAME_SECONDS, bounds.min_count)
    result = label_speakers(features, activity, bounds, config, oracle)
    track_count, frame_count = max(result.track_count, 1), activity.is_speech.shape[1]
    frame_labels = np.where(activity.is_speech, activity.expand_to_frames(result.labels), -1)
    turns = [
        find_turns((frame_labels == track).any(0), FRAME_SECONDS, frame_count * FRAME_SECONDS, config)
        for track in range(track_count)
    ]
    expected_count = len(example.reference_paths) or len(features.turns or ())
    scores |= {"found": sum(map(bool, turns)), "expected": expected_count}
    if example.set_name != "meetings" and not example.known_count:
        scores["count"] = scores["found"] == expected_count
    if example.reference_paths:
        si_snr = compute_track_si_snr(features, assign_frames(activity, result.labels, config), track_count)
        improvements = si_snr - features.mixture_si_snr
        if expected_count > 1:  # a lone speaker's mixture is already its reference
            scores["si_snri"] = (
                improvements[linear_sum_assignment(improvements, maximize=True)].sum() / expected_count
            )
        else:
            scores["lone_si_snr"] = si_snr.max()
    if features.turns and example.set_name in ("dev-calls", "meetings"):
        found, expected = (rasterize_turns(group, frame_count) for group in (turns, features.turns.values()))
        shared = found @ expected.T
        correct = shared[linear_sum_assignment(shared, maximize=True)].sum()
        found_counts, expected_counts = found.sum(0), expected.sum(0)
        scores["der_frames"] = (
            ((found_counts > 0) != (expected_counts > 0)) @ np.maximum(found_counts, expected_counts),
            ((found_counts > 0) & (expected_counts > 0)) @ abs(found_counts - expected_counts),
            np.minimum(found_counts, expected_counts).sum() - correct,
            expected_counts.sum(),
        )
    for embedding, (_, reference_index) in zip(
        features.voice_embeddings, example.voices * with_voices, strict=False
    ):
        result = label_by_voice(activity, bounds, embedding[None], config)
        if reference_index is None:
            scores["absent"] = not result.voice_matches[0].is_found
        else:
            frame_tracks = assign_frames(activity, result.labels, config)
            scores["present"] = (
                compute_track_si_snr(features, frame_tracks, result.track_count)[0, reference_index] >= 10
            )
    return scores


def score_sets(all_features, config, with_voices=True, oracle=None):
    """Each set's values of each metric, one per recording."""
    values = defaultdict(lambda: defaultdict(list))
    for features in all_features:
        for metric, value in score_example(features, config, with_voices, oracle).items():
            values[features.example.set_name][metric].append(value)
    for metrics in values.values():
        if "der_frames" in metrics:
            *error_frames, speech_frames = np.sum(metrics.pop("der_frames"), 0)
            for name, frames in zip(
                ("der", "detection", "overlap", "confusion"), (sum(error_frames), *error_frames), strict=True
            ):
                metrics[name] = [frames / speech_frames]
    return values


def print_scores(values):
    for set_name, metrics in values.items():
        means = (
            f"{metric} {np.mean(row):.3f} (min {np.min(row):.1f})"
            if "snr" in metric
            else f"{metric} {np.mean(row):.3f}"
            for metric, row in metrics.items()
            if metric not in ("found", "expected")
        )
        print(f"{set_name} ({len(metrics['found'])} files):", *means, sep="  ")
