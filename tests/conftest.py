import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support import load_test_speech, write_audio

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_unconfigure():
    gc.unfreeze()  # `stream` froze this process's objects, which triton would report as leaks


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def voices():
    """(2, samples): 5.25 s of speech by each of two speakers."""
    return load_test_speech("cards", "caller", samples=84000)


@pytest.fixture(scope="session")
def mixture(voices):
    return voices.sum(0)


@pytest.fixture
def write_clip(mixture):
    """Return a function that writes a different 0.75 s excerpt of the mixture on each call."""
    offsets = iter(range(0, 60000, 700))
    return lambda path, **keywords: write_audio(path, mixture[next(offsets) :][:12000], **keywords)
