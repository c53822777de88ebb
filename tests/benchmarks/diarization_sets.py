"""The recordings on which diarization is fitted and reported, and their cached features.

Each set is split by the index of its recordings in name order: even ones are fitted, odd ones reported.
"""

import pickle
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sepcli.audio.read import load_audio
from sepcli.audio.source import wrap_array
from sepcli.data.rttm import read_rttm
from sepcli.diarization.frames import get_frame_length, split_frames
from sepcli.inference.enrollment import Enrollment
from sepcli.inference.recording import Recording
from sepcli.inference.stages import prepare_model_input, separate_streams
from sepcli.metrics.si_snr import compute_si_snr

SAMPLE_RATE = 16000
HALVES = {"fit": slice(0, None, 2), "report": slice(1, None, 2)}
VOICE_SECONDS = 10


@dataclass
class Example:
    set_name: str
    path: Path
    reference_paths: list[Path] = field(default_factory=list)
    rttm_path: Path | None = None
    known_count: int | None = None
    """Passed as `speakers`."""
    voices: list[tuple[Path, int | None]] = field(default_factory=list)
    """Enrollment samples, each with the index of its reference, or None if that speaker is absent."""


@dataclass
class Features:
    example: Example
    segments: list
    row_products: np.ndarray
    """(rows, rows, frames), where the rows are the streams and the residual."""
    reference_products: np.ndarray
    """(rows, references, frames)"""
    reference_energies: np.ndarray
    mixture_si_snr: np.ndarray
    turns: dict | None
    voice_embeddings: np.ndarray


def list_examples(sets_directory, data_directory, half):
    def list_dataset(name, known_count=None, step=1):
        directory = sets_directory / name
        for path in sorted(directory.glob("mix/*.wav"))[HALVES[half]][::step]:
            references = sorted(directory.glob(f"s*/{path.name}"), key=lambda path: int(path.parent.name[1:]))
            rttm_path = directory / "rttm" / f"{path.stem}.rttm"
            yield Example(name, path, references, rttm_path if rttm_path.exists() else None, known_count)

    examples = [*list_dataset("dev-calls"), *list_dataset("dev-2mix", 2, step=2)]
    pairs = [example for example in examples if example.known_count]
    examples += [replace(example, set_name="dev-2mix, auto", known_count=None) for example in pairs]
    for path in sorted(data_directory.glob("speech/dev/*/*"))[HALVES[half]][::2]:
        examples.append(Example("utterances", path, [path]))
    for path in sorted(data_directory.glob("meetings/*.flac"))[HALVES[half]]:
        examples.append(Example("meetings", path, rttm_path=path.with_suffix(".rttm")))
    examples += [Example("noise", path) for path in sorted(data_directory.glob("noise/dev*/*"))[HALVES[half]]]
    utterances = {
        path: len(load_audio(path)[0]) / SAMPLE_RATE for path in sorted(data_directory.glob("speech/dev/*/*"))
    }
    for index, example in enumerate(list_dataset("dev-meetings")):
        example.voices = choose_voices(read_rttm(example.rttm_path), utterances, np.random.default_rng(index))
        examples.append(example)
    return [
        *examples,
        *list_dataset("train-meetings"),
        *list_dataset("dev-lone"),
        *list_dataset("dev-room", 2),
        *list_dataset("dev-talk"),
    ]


def choose_voices(turns, utterance_seconds, rng):
    """An utterance that the meeting lacks, of a speaker who is present and of one who is not.

    The RTTM does not name the corpus's speakers, so a turn's duration identifies its utterance.
    """
    speaker_utterances = {}
    for name, intervals in turns.items():
        matches = [
            [path for path, seconds in utterance_seconds.items() if abs(seconds - (end - start)) < 2e-3]
            for start, end in intervals
        ]
        speakers = set.intersection(
            *({path.parent for path in paths} for paths in matches if paths),
            {p.parent for p in utterance_seconds},
        )
        for speaker in speakers:
            speaker_utterances[speaker] = (
                int(name[1:]) - 1 if len(speakers) == 1 else None,
                set().union(*matches),
            )
    candidates = [path for path, seconds in utterance_seconds.items() if seconds >= 4]
    present = [
        (path, speaker_utterances[path.parent][0])
        for path in candidates
        if path.parent in speaker_utterances
        and speaker_utterances[path.parent][0] is not None
        and path not in speaker_utterances[path.parent][1]
    ]
    absent = [(path, None) for path in candidates if path.parent not in speaker_utterances]
    return [group[rng.integers(len(group))] for group in (present, absent) if group]


def load_features(example, get_separator, cache_directory):
    """`get_separator` maps a known count to a `Separator`. Delete the cache when the weights change."""
    stem = cache_directory / example.set_name / example.path.parent.name / example.path.name
    stem.parent.mkdir(parents=True, exist_ok=True)
    streams_path, features_path = Path(f"{stem}.npy"), Path(f"{stem}.pickle")
    if not features_path.exists():
        engine = get_separator(example.known_count).load()
        if not streams_path.exists():
            np.save(streams_path, separate_example(example, engine))
        features_path.write_bytes(pickle.dumps(extract_features(example, np.load(streams_path), engine)))
    return pickle.loads(features_path.read_bytes())


def separate_example(example, engine):
    samples, sample_rate = load_audio(example.path)
    with closing(Recording(wrap_array(samples, sample_rate))) as recording:
        model_input = prepare_model_input(iter([samples]), sample_rate, SAMPLE_RATE, engine.options)
        return np.hstack(list(separate_streams(engine.backend, model_input, recording, read_ahead=True)))


def extract_features(example, block, engine):
    frame_length, length = get_frame_length(SAMPLE_RATE), block.shape[1]
    references = np.zeros((len(example.reference_paths), length), np.float32)
    for row, path in zip(references, example.reference_paths, strict=True):
        samples = load_audio(path, SAMPLE_RATE)[0][:length]
        row[: len(samples)] = samples - samples.mean()
    rows = split_frames(np.vstack([block[1:], block[0] - block[1:].sum(0)]), frame_length)
    reference_frames = np.reshape(
        [split_frames(row, frame_length) for row in references], (-1, *rows.shape[1:])
    )
    config = engine.tracker.config.adapt_to_recording(length / SAMPLE_RATE, example.known_count or 1)
    voices = {str(index): path for index, (path, _) in enumerate(example.voices)}
    return Features(
        example,
        list(engine.tracker.extract_segments(iter([block]), config)),
        np.einsum("afl,bfl->abf", rows, rows),
        np.einsum("afl,bfl->abf", rows, reference_frames),
        np.square(references, dtype=float).sum(1),
        np.array([compute_si_snr(block[0].astype(float), row.astype(float)) for row in references]),
        read_rttm(example.rttm_path) if example.rttm_path else None,
        Enrollment(voices, engine.tracker.embedder).get_embeddings(SAMPLE_RATE),
    )
