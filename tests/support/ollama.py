"""A real Ollama with SmolLM2-135M, on loopback. It has a home of its own, and its cloud is switched off."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.llama import free_port, smollm2_gguf, wait_until_up

CHATML = """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
MODELS = {"smol": {}, "smol-neutral": {"top_k": 0, "repeat_penalty": 1}}


@contextmanager
def running_ollama(cache, home):
    """Yield the address of a server that has `MODELS`, each made from the local file."""
    if not (program := shutil.which(os.environ.get("OLLAMA", "ollama"))):
        pytest.skip("ollama is not on PATH or in OLLAMA; conda-forge has it")
    weights, port, log = smollm2_gguf(cache), free_port(), home / "server.log"
    environment = {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "256",
    }
    with log.open("w") as file:
        process = subprocess.Popen(
            [program, "serve"], env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        wait_until_up(process, port, "/api/version", log)
        assert "cloud disabled: true" in log.read_text()
        for name, parameters in MODELS.items():
            lines = [f"FROM {weights}", f'TEMPLATE """{CHATML}"""', "PARAMETER num_thread 1"]
            lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
            (home / "Modelfile").write_text("\n".join(lines))
            subprocess.run(
                [program, "create", name], cwd=home, env=environment, check=True, capture_output=True
            )
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # with the processes in which it runs its models
        process.wait()
        shutil.rmtree(home / "models", ignore_errors=True)
