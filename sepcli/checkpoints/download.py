"""Download other authors' models into the caches that their own tools use."""

import http.client
import shutil
import ssl
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from sepcli.atomic import write_atomically
from sepcli.checkpoints.catalogue import CATALOGUE, compute_sha256
from sepcli.errors import SepcliError

TORCHAUDIO_SERVER = "https://download.pytorch.org"
TORCHAUDIO_ASSET = "torchaudio/models/conv_tasnet_base_libri2mix.pt"
TIMEOUT_SECONDS = 60


class UnavailableError(SepcliError):
    """The model is not cached, and its server cannot be reached or refuses to serve it."""


def download_from_hub(name: str, file_names: Sequence[str]) -> Path:
    """Return the cache directory with those of `file_names` that `hf:OWNER/REPO[@REVISION]` has."""
    import huggingface_hub
    from huggingface_hub import utils

    repository, _, revision = name.removeprefix("hf:").partition("@")
    entry = CATALOGUE.get(f"hf:{repository}")
    pinned_entry = entry if entry and entry.revision and revision in ("", entry.revision) else None
    try:
        with utils.disable_progress_bars():
            directory = huggingface_hub.snapshot_download(
                repository,
                revision=pinned_entry.revision if pinned_entry else revision or None,
                allow_patterns=list(file_names),
            )
    except Exception as error:  # the hub's client propagates its HTTP library's errors
        raise _translate_hub_error(error, revision) from error
    if pinned_entry:
        _check_digest(Path(directory), file_names, pinned_entry.sha256)
    return Path(directory)


def _check_digest(directory: Path, file_names: Sequence[str], expected_sha256: str | None) -> None:
    """Check the first of `file_names` that exists, which is the one that will be loaded."""
    checkpoint = next((directory / name for name in file_names if (directory / name).is_file()), None)
    if checkpoint and (sha256 := compute_sha256(checkpoint)) != expected_sha256:
        raise SepcliError(
            f"{checkpoint}: expected the SHA-256 {expected_sha256}, got {sha256}; delete it and try again"
        )


def download_from_torchaudio() -> Path:
    """Return the cached checkpoint. One that does not load is downloaded again."""
    import torch.hub

    path, url = Path(torch.hub.get_dir(), TORCHAUDIO_ASSET), f"{TORCHAUDIO_SERVER}/{TORCHAUDIO_ASSET}"
    if path.exists() and _is_checkpoint(path):
        return path
    # `torch.hub.download_url_to_file` would cache a response that ends early.
    try:
        with write_atomically(path) as temp_path:
            with (
                urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
                temp_path.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
            if not _is_checkpoint(temp_path):
                raise SepcliError(
                    f"incomplete download: expected a checkpoint from {url}, "
                    f"got {temp_path.stat().st_size} bytes that do not load"
                )
    except urllib.error.HTTPError as error:
        raise UnavailableError(f"{url} returned HTTP {error.code}") from error
    except urllib.error.URLError as error:
        raise UnavailableError(f"not cached, and no network path to {url}: {error.reason}") from error
    except (http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError) as error:
        raise SepcliError(f"incomplete download from {url}: {error}") from error
    except OSError as error:
        raise _make_cache_error(path.parent, error, "TORCH_HOME") from error
    return path


def _is_checkpoint(path: Path) -> bool:
    from sepcli.checkpoints.importers.tensors import read_pickle

    try:
        read_pickle(path)
    except SepcliError:
        return False
    return True


def _translate_hub_error(error: Exception, revision: str) -> SepcliError:

    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx

    # When it cannot reach the hub and finds nothing in its cache, the client chains the reason.
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    match cause:
        case errors.HFValidationError():
            return SepcliError("expected a hub model of the form hf:OWNER/REPO[@REVISION]")
        case errors.RevisionNotFoundError():
            return SepcliError(f"the hub has no such revision: {revision}")
        case errors.GatedRepoError():
            return SepcliError("the model is gated; accept its terms on the hub, then run `hf auth login`")
        case errors.RepositoryNotFoundError():
            return SepcliError("the hub has no such model; for a private one, run `hf auth login`")
        case errors.HfHubHTTPError() | httpx.HTTPStatusError():
            return UnavailableError(f"the hub returned HTTP {cause.response.status_code}")
        case errors.OfflineModeIsEnabled():
            return UnavailableError("not cached, and HF_HUB_OFFLINE forbids a download")
        case httpx.ProxyError():
            return UnavailableError(f"not cached, and the proxy refused the connection to the hub: {cause}")
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return UnavailableError(f"not cached, and no network path to the hub: {cause}")
        case OSError() if cause.errno:
            return _make_cache_error(Path(constants.HF_HUB_CACHE), cause, "HF_HOME")
    return SepcliError(f"the download failed: {' '.join(str(cause).split()) or type(cause).__name__}")


def _make_cache_error(directory: Path, error: OSError, variable: str) -> SepcliError:
    return SepcliError(f"cannot write to the cache {directory}: {error.strerror}; {variable} selects another")
