"""Well-known models by other authors. Their scores are the authors' own, on other test sets."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

TORCHAUDIO = "torchaudio:CONVTASNET_BASE_LIBRI2MIX"
TIGER = "hf:JusperLee/TIGER-speech"
ALIASES = {"tiger": TIGER}
JSON_KEYS = {"sample_rate": "rate", "speaker_count": "speakers"}


@dataclass(frozen=True)
class ModelEntry:
    name: str
    sample_rate: int
    speaker_count: int
    megabytes: float
    """For other authors' models, from their number of float32 parameters."""
    licence: str
    score: float | None = None
    test_set: str | None = None
    revision: str | None = None
    sha256: str | None = None
    """The digest of the checkpoint file at `revision`."""
    scored_by: str = "its authors"

    def to_json(self) -> dict[str, Any]:
        return {JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}


RESEARCH_ONLY = "research-only training data"
CATALOGUE = {
    entry.name: entry
    for entry in (
        ModelEntry(
            "hf:JorisCos/ConvTasNet_Libri2Mix_sepclean_16k",
            16000,
            2,
            20,
            "CC BY-SA",
            15.2,
            "Libri2Mix",
            "e1ef95ab7a037950f3a606b9a56760cf94701d3d",
            "8d97f012f7b2f22bb79cb0d0983a7ba27a52c1796ee3f63cbf25b4d28630adce",
        ),
        ModelEntry(
            "hf:JorisCos/ConvTasNet_Libri2Mix_sepnoisy_16k",
            16000,
            2,
            20,
            RESEARCH_ONLY,
            12.6,
            "noisy Libri2Mix",
        ),
        ModelEntry(
            "hf:JorisCos/ConvTasNet_Libri3Mix_sepclean_16k", 16000, 3, 20, "see its card", 12.3, "Libri3Mix"
        ),
        ModelEntry(
            "hf:JorisCos/ConvTasNet_Libri1Mix_enhsingle_16k",
            16000,
            1,
            20,
            RESEARCH_ONLY,
            11.3,
            "Libri1Mix",
            "bb8a876bc157b5cf3c405994accb798c49146016",
            "dd8ddefe95a35761f8a48643a618eba908572d04d33208a8ed5451fb5a4378d0",
        ),
        ModelEntry("hf:mpariente/ConvTasNet_WHAM_sepclean", 8000, 2, 20, RESEARCH_ONLY),
        ModelEntry("hf:speechbrain/sepformer-wsj02mix", 8000, 2, 103, "Apache-2.0", 22.4, "WSJ0-2mix"),
        ModelEntry("hf:speechbrain/sepformer-libri2mix", 8000, 2, 103, "Apache-2.0", 20.6, "Libri2Mix"),
        ModelEntry("hf:speechbrain/sepformer-whamr16k", 16000, 2, 103, f"Apache-2.0; {RESEARCH_ONLY}"),
        ModelEntry(
            TIGER,
            16000,
            2,
            3.4,
            "Apache-2.0",
            revision="f0340340b2d9bbf72074edf8c076dcab59a10ba2",
            sha256="7e5fac7a9083c94b3a00c524f323188d4dd19ef09a54c29d1fec12ac114922db",
        ),
        ModelEntry(TORCHAUDIO, 8000, 2, 20, "see torchaudio", 15.3, "Libri2Mix"),
    )
}


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_entry(name: str, checkpoint: Path) -> ModelEntry | None:
    """Identify a checkpoint by its hub name at any revision, or a local copy by its digest."""
    sha256 = compute_sha256(checkpoint)
    entries = (entry for entry in CATALOGUE.values() if entry.sha256 == sha256)
    return next(entries, None) or CATALOGUE.get(name.partition("@")[0])
