"""All the models that sepcli knows by name."""

import tomllib

from sepcli.checkpoints import registry
from sepcli.checkpoints.catalogue import CATALOGUE, ModelEntry


def list_entries() -> list[ModelEntry]:
    """Return the bundled models, then the catalogue's."""
    scores = tomllib.loads((registry.WEIGHTS_DIRECTORY / "scores.toml").read_text(encoding="utf-8"))
    bundled = [
        _create_bundled_entry(name, scores[name])
        for name in (*registry.BUNDLED_MODELS, *registry.CLASSICAL_MODELS)
    ]
    return [*bundled, *CATALOGUE.values()]


def _create_bundled_entry(name: str, scores: dict[str, float]) -> ModelEntry:
    location = registry.locate_model(name)
    header, capabilities = registry.read_header(location), registry.read_capabilities(location)
    test_set, score = next(iter(scores.items()))
    return ModelEntry(
        name=name,
        sample_rate=header["rate"] if header else registry.CLASSICAL_SAMPLE_RATE,
        speaker_count=capabilities.max_stream_count if capabilities else 0,
        megabytes=round(sum(path.stat().st_size for path in location.files) / 1e6, 1),
        licence="CC BY 4.0" if location.files else "MIT",
        score=score,
        test_set=test_set,
        scored_by="sepcli",
    )
