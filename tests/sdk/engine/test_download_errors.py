"""A failed download from a mock hub gives one line that names its cause."""

import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.commands import command, refusal
from tests.support.tiny import plain_model


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory`, and applies `server.fault` to the file `server.faulty_file`."""

    def do_GET(self):
        path = self.server.directory / self.path.rpartition("/")[2]
        fault = self.server.fault if path.name == self.server.faulty_file else None
        if fault == "disconnect":
            return
        is_file = "/resolve/" in self.path and path.is_file()
        content = path.read_bytes() if is_file and fault in (None, "truncate") else b""
        self.send_response(fault if isinstance(fault, int) else 200 if is_file else 404)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if not is_file and path.name != "model.safetensors":  # a mirror omits the header
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if fault else content)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.faulty_file, server.fault = Path(tiny), None, None
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "constants.ENDPOINT": url,
            "constants.HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "constants.HF_HUB_CACHE": str(tmp_path / "cache"),
            "constants.HF_HUB_OFFLINE": False,
            "constants.HF_HUB_ETAG_TIMEOUT": 1_500_000_000,  # httpcore2 2.19.0 overflows on this
            "hf_api.api.endpoint": url,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.{name}", value)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def build_arguments(tmp_path):
    return ["run", "--game=bandit", "--model=team/tiny", "--set=matches=1", "--out", tmp_path / "run"]


def test_a_model_is_downloaded_under_a_very_large_timeout_and_then_loads_offline(hub, tmp_path, monkeypatch):
    assert " 0 errors" in command("arena", *build_arguments(tmp_path))[0]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert " 0 errors" in command("arena", *build_arguments(tmp_path / "offline"))[0]


def test_the_shards_of_a_model_are_downloaded(hub, tiny, tmp_path):
    hub.directory = shutil.copytree(
        hub.directory, tmp_path / "sharded", ignore=lambda *_: ["model.safetensors"]
    )
    plain_model(tiny).save_pretrained(hub.directory, max_shard_size="100KB")
    hub.faulty_file, hub.fault = max(hub.directory.glob("model-*")).name, 503
    assert "503 Service Unavailable" in refusal("arena", *build_arguments(tmp_path))
    hub.fault = None
    assert " 0 errors" in command("arena", *build_arguments(tmp_path))[0]


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (401, "set HF_TOKEN"),
        (503, "503 Service Unavailable"),
        ("disconnect", "Server disconnected"),
        ("truncate", "without sending complete message body"),
    ],
)
def test_a_failed_download_gives_one_line_with_its_cause(hub, tmp_path, caplog, filename, fault, cause):
    hub.faulty_file, hub.fault = filename, fault
    message = refusal("arena", *build_arguments(tmp_path))
    assert "team/tiny" in message and cause in message
    assert not [record for record in caplog.records if record.name.startswith("huggingface_hub")]
