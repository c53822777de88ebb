"""The audio-visual stages of the offline pipeline, which turn the first stage's streams into people's tracks.

cluster_speakers -> measure_lips -> split_clusters -> find_people -> assign_people -> the second stage
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sepcli.checkpoints.format import Model
from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER
from sepcli.diarization.clustering import SpeakerBounds, cluster_speakers
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.face_assignment import assign_people, select_people
from sepcli.diarization.face_config import FaceAssignmentConfig
from sepcli.diarization.lip_evidence import compute_lip_evidence
from sepcli.diarization.overlaps import SecondPassConfig
from sepcli.diarization.people import PersonGrouping, split_clusters
from sepcli.diarization.speakers import TrackLabels
from sepcli.dsp.blocks import Blocks, Spool
from sepcli.inference.backends.chunk_runner import ChunkRunner
from sepcli.inference.lip_synchrony import LipSynchronyMeter, count_moving_mouths
from sepcli.inference.optimize import optimize_for_inference
from sepcli.inference.options import Options
from sepcli.inference.recording import Recording
from sepcli.inference.second_pass import Corrections
from sepcli.inference.second_stage import SecondStage, run_second_stage
from sepcli.inference.threads import InferencePool
from sepcli.inference.tracking import StreamLabeler
from sepcli.inference.video_offset import find_coarse_offset
from sepcli.models.audio_visual import AudioVisual
from sepcli.video.faces import Faces
from sepcli.video.frames import FPS


@dataclass(frozen=True, kw_only=True)
class FaceLabels(TrackLabels):
    """The tracks are the faces from left to right, and then the off-screen speakers."""

    offsets: list[int]
    """For each face, the video frames by which the audio is later than the lips."""


class FaceDiarizer:
    def __init__(
        self,
        model: Model,
        options: Options,
        device: torch.device,
        pool: InferencePool,
        voice_config: DiarizationConfig,
    ) -> None:
        optimized = optimize_for_inference(
            model.network.require_interface(AudioVisual), device, options.precision
        )
        self.config, self._voice_config = FaceAssignmentConfig(), voice_config
        self._sample_rate, self._chunk_seconds = model.sample_rate, options.chunk
        self._meter = LipSynchronyMeter(optimized, pool)
        self._runner = ChunkRunner(
            partial(run_second_stage, optimized, self.config.evidence_scale), model, 2, device, pool
        )

    def create_labeler(self, blocks: Spool, recording: Recording) -> StreamLabeler:
        """`blocks` must hold the mixture and the streams by the time that the labeler is called."""
        faces = recording.faces
        assert faces is not None
        faces.undo_merge()  # the pipeline starts again if its downmix was wrong
        frame_count = min(faces.frame_count, round(self._voice_config.short_clip_seconds * FPS))
        speaker_count = count_moving_mouths(faces, frame_count, self.config.min_mouth_movement)
        return StreamLabeler(partial(self._label_streams, blocks, faces), speaker_count)

    def _label_streams(
        self,
        blocks: Spool,
        faces: Faces,
        activity: SpeechActivity,
        bounds: SpeakerBounds,
        clustering_config: DiarizationConfig,
    ) -> FaceLabels:
        """Also merge the tracks of `faces`, which leaves one for each face that gets a track."""
        config, voice_config = self.config, self._voice_config
        offset = find_coarse_offset((block[0] for block in blocks), faces, config.coarse_offset_deviations)
        measurements = self._meter.measure_lips(blocks, activity, faces, offset)
        evidence = compute_lip_evidence(measurements, len(activity.frame_counts), len(faces), config)
        # Over-clustering is safe: `find_people` merges clusters again, with the faces as evidence.
        clustering = cluster_speakers(
            activity, SpeakerBounds(max(bounds.min_count, 2)), np.zeros((0, 0)), clustering_config
        )
        labels = split_clusters(activity, clustering.labels, evidence, config)
        seconds = faces.visible_seconds
        people = PersonGrouping(
            activity, labels, evidence, faces.compute_link_scores(), seconds, voice_config, config
        ).find_people(bounds)
        labels = assign_people(activity, people, evidence, voice_config, config)
        visible, offscreen = select_people(people, labels, seconds * FPS / faces.frame_count, bounds, config)
        visible = [
            visible[index] for index in faces.merge_tracks([people[index].face_indices for index in visible])
        ]
        tracks = np.full(len(people) + 1, NO_SPEAKER)
        tracks[visible + offscreen] = np.arange(len(visible + offscreen))
        labels, track_count = tracks[labels], max(len(visible + offscreen), bounds.min_count)
        longest_faces = [max(people[index].face_indices, key=seconds.__getitem__) for index in visible]
        return FaceLabels(
            labels,
            track_count,
            has_speech=bool((labels != NO_SPEAKER).any()),
            offsets=(offset + evidence.offsets[longest_faces]).tolist(),
        )

    def compute_corrections(
        self, tracks: Blocks, is_speech: np.ndarray, labels: TrackLabels, recording: Recording
    ) -> Corrections:
        assert isinstance(labels, FaceLabels) and recording.faces is not None
        config, sample_rate = self.config, self._sample_rate
        window_config = SecondPassConfig(margin_seconds=config.margin_seconds)
        stage = SecondStage(
            {2: self._runner},
            sample_rate,
            sample_rate,
            self._chunk_seconds,
            window_config,
            recording.faces,
            labels.offsets,
        )
        return stage.compute_corrections(tracks, is_speech, recording)
