"""A training run keeps the reflection limit that it began with."""

import json

from tests.trainer.methods.test_playbook import learn, scripted_server


def test_a_run_that_was_stored_with_the_earlier_default_resumes_with_it(server, tmp_path):
    server.answer = scripted_server()
    learn(
        server, tmp_path, {"max_tokens": 4000, "reflection": {"max_tokens": 256}}, {"matches": 0}, updates=1
    )
    assert len(learn(server, tmp_path, {"max_tokens": 4000}, {"matches": 0}, updates=2)) == 2
    assert json.loads((tmp_path / "agent.json").read_text())["settings"]["reflection"]["max_tokens"] == 256
