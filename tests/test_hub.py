"""Downloads, against a local server that implements the hub's protocol."""

import hashlib
import json
import os
import re
import resource
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

from sepcli.checkpoints import download, registry
from sepcli.checkpoints.catalogue import CATALOGUE, TIGER, TORCHAUDIO
from tests.support import CHECKPOINTS, COMMAND, EXAMPLE, list_files, read_audio, run_cli

ASTEROID = {"pytorch_model.bin": (CHECKPOINTS / "asteroid-plain.pth").read_bytes(), "huge.zip": b"not needed"}
PINNED = "JorisCos/ConvTasNet_Libri2Mix_sepclean_16k"
UNPINNED = "JorisCos/ConvTasNet_Libri2Mix_sepnoisy_16k"
TORCHAUDIO_BYTES = (CHECKPOINTS / "torchaudio.pt").read_bytes()
REPOSITORIES = {
    "lab/tasnet": ASTEROID,
    "lab/sepformer": {path.name: path.read_bytes() for path in (CHECKPOINTS / "sepformer").iterdir()},
    TIGER.removeprefix("hf:"): {path.name: path.read_bytes() for path in (CHECKPOINTS / "tiger").iterdir()},
    PINNED: ASTEROID,
    "lab/forbidden": ASTEROID,
    "lab/forbidden-file": ASTEROID,
    UNPINNED: {"pytorch_model.bin": (CHECKPOINTS / "asteroid-odd-stride.pth").read_bytes()},
}
COMMIT = "a" * 40
ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith(download.TORCHAUDIO_ASSET):
            return self.send_body(*self.server.torchaudio_response)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        repository, kind, revision, name = route.groups() if route else [None] * 4
        self.server.requested_files.append(name)
        if repository not in REPOSITORIES:
            return self.send_body(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if repository == "lab/forbidden" or (repository, kind) == ("lab/forbidden-file", "resolve"):
            return self.send_body(b"{}", 403, {})
        commit = revision if len(revision or "") == 40 else COMMIT
        if revision not in (None, "main", "v2", commit):
            return self.send_body(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        files = REPOSITORIES[repository]
        if kind == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
            return self.send_body(files[name], 200, headers)
        tree = [
            {"type": "file", "path": file_name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file_name, data in files.items()
        ]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.send_body(json.dumps(tree if kind == "tree" else info).encode(), 200, {})

    do_HEAD = do_GET

    def send_body(self, body, status, headers):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requested_files = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [
            name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("TORCH_HOME", "torch")
        monkeypatch.setattr(download, "TORCHAUDIO_SERVER", os.environ["HF_ENDPOINT"])
        yield server
        server.shutdown()


def run_in_subprocess(*arguments, status=0, **keywords):
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **keywords)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_pulled_model_works_offline(hub):
    assert "pytorch_model.bin" in run_in_subprocess("models", "pull", "hf:lab/tasnet@v2")
    assert "masknet.ckpt" in run_in_subprocess("models", "pull", "hf:lab/sepformer")
    assert "huge.zip" not in hub.requested_files
    hub.shutdown(), hub.server_close()
    run_in_subprocess("separate", EXAMPLE / "mix.wav", "--model", "hf:lab/tasnet@v2")
    run_cli("separate", EXAMPLE / "mix.wav", "--model", CHECKPOINTS / "asteroid-plain.pth", "-o", "local")
    assert np.array_equal(read_audio("separated/mix_s1.wav"), read_audio("local/mix_s1.wav"))
    error = run_in_subprocess("separate", EXAMPLE / "mix.wav", "--model", "hf:lab/other", status=1)
    assert "no network" in error and "sandglasset" in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lab/other", "no such model"),
        ("lab/tasnet@v9", "no such revision"),
        ("a/b/c", "OWNER/REPO"),
        (PINNED, "SHA-256"),
        ("lab/forbidden", "HTTP 403"),
        ("lab/forbidden-file", "HTTP 403"),
    ],
)
def test_hub_failures_name_their_cause(hub, name, cause):
    assert cause in run_in_subprocess("models", "pull", f"hf:{name}", status=1)


def test_tiger_is_pinned_to_its_revision_and_digest_unless_another_revision_is_named(hub):
    error = run_in_subprocess("models", "pull", "tiger", status=1)
    assert CATALOGUE[TIGER].revision in error and f"expected the SHA-256 {CATALOGUE[TIGER].sha256}" in error
    paths = run_in_subprocess("models", "pull", f"{TIGER}@v2").split()
    assert [Path(path).name for path in paths] == ["model.safetensors", "config.json"]


def test_torchaudio_cache_is_used(hub):
    hub.torchaudio_response = (b"", 404, {})
    cached = Path("torch/hub", download.TORCHAUDIO_ASSET)
    cached.parent.mkdir(parents=True)
    shutil.copy(CHECKPOINTS / "torchaudio.pt", cached)
    assert registry.load_model(TORCHAUDIO).sample_rate == 8000


def test_catalogue_rate_overrides_the_rate_stored_on_the_hub(hub):
    assert json.loads(run_in_subprocess("models", "show", f"hf:{UNPINNED}@v2", "--json"))["rate"] == 16000


def test_unwritable_cache_is_named(hub):
    Path("cache").touch(), Path("torch").touch()
    hub_error = run_in_subprocess("models", "pull", "hf:lab/tasnet", status=1)
    for error in (hub_error, run_cli("models", "pull", TORCHAUDIO, status=1).stderr):
        assert "cannot write to the cache" in error and "Not a directory" in error and "network" not in error


def test_full_disk_is_named(hub):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    error = run_in_subprocess("models", "pull", "hf:lab/tasnet", status=1, preexec_fn=limit_file_size)
    assert "cannot write to the cache" in error and "File too large" in error
    assert (
        Path(run_in_subprocess("models", "pull", "hf:lab/tasnet").strip()).read_bytes()
        == ASTEROID["pytorch_model.bin"]
    )


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((b"", 403, {}), "HTTP 403"),
        ((TORCHAUDIO_BYTES[:999], 200, {"Content-Length": len(TORCHAUDIO_BYTES)}), "incomplete download"),
        ((b"<html>Sign in</html>", 200, {}), "got 20 bytes that do not load"),
    ],
    ids=["forbidden", "truncated", "captive portal"],
)
def test_failed_torchaudio_download_names_its_cause_and_caches_nothing(hub, response, cause):
    hub.torchaudio_response = response
    assert cause in run_cli("models", "pull", TORCHAUDIO, status=1).stderr and not list_files("torch")


def test_partial_torchaudio_file_is_downloaded_again(hub):
    hub.torchaudio_response = (TORCHAUDIO_BYTES, 200, {})
    cached = Path("torch/hub", download.TORCHAUDIO_ASSET)
    cached.parent.mkdir(parents=True)
    cached.write_bytes(TORCHAUDIO_BYTES[:999])
    assert registry.load_model(TORCHAUDIO).sample_rate == 8000 and cached.read_bytes() == TORCHAUDIO_BYTES
