import anyio
import pytest
import torch
from transformers import AutoTokenizer

from arena import Config, load_run, run_tournament
from mage_sdk import FunctionModel
from tests.support.commands import command, refusal
from tests.support.tiny import END, plain_model
from tests.support.training import metrics, sets


def logs_of(folder, player, model=None, **keys):
    players = {"teacher": player, "other": {"bot": "random"}}
    config = Config(**{"game": "kuhn", "matches": 16, "players": players} | keys)
    anyio.run(lambda: run_tournament(config, folder, models={"teacher": model} if model else {}))
    return folder


def imitate(logs, model, out, *keys):
    return [
        "imitate",
        logs,
        "--player",
        "teacher",
        "--model",
        model,
        "--out",
        out,
        *sets("agent.dtype=float32", *keys),
    ]


def test_the_loss_is_the_cross_entropy_of_the_valid_replies_in_rewarding_matches(tiny, tmp_path):
    teacher = FunctionModel(
        lambda request: ("<action>bet</action>", "Um.", "So: <action>pass</action>")[request.seed % 3]
    )
    logs = logs_of(tmp_path / "logs", {"model": "any", "memory": "none"}, teacher, episodes=1, matches=10)
    command("trainer", *imitate(logs, tiny, tmp_path / "out", "optimizer.minibatches=1"), "--min-reward=1")
    model, tokenizer, losses = plain_model(tiny), AutoTokenizer.from_pretrained(tiny), []
    for match in load_run(logs).transcripts():
        for call, messages in zip(match.calls, match.prompts(), strict=True):
            if call.valid and match.rewards[0][call.seat] >= 1:
                chat = [{"role": message.role, "content": message.content} for message in messages]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
                reply = [*tokenizer.encode(call.reply), END]
                logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
                losses += torch.nn.functional.cross_entropy(
                    logits, torch.tensor(reply), reduction="none"
                ).tolist()
    first, _, last = metrics(tmp_path / "out")
    assert first["decisions"] == len(losses)
    assert first["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert last["loss"] < first["loss"]


def test_of_a_bots_matches_against_itself_only_the_winning_seat_is_imitated(tiny, tmp_path):
    players = {"teacher": {"bot": "nash"}}
    logs = logs_of(tmp_path / "logs", None, players=players, self_play=True, episodes=1, matches=8)
    command("trainer", *imitate(logs, tiny, tmp_path / "out", "updates=1"), "--min-reward=1")
    episodes = [match.episodes[0] for match in load_run(logs).transcripts()]
    won = [episode.rewards[step.moves[0].seat] > 0 for episode in episodes for step in episode.steps]
    assert metrics(tmp_path / "out")[0]["calls"] == sum(won)


@pytest.mark.slow
def test_a_bot_teaches_the_format_and_training_goes_on_from_it(tiny, tmp_path):
    logs, warm = logs_of(tmp_path / "logs", {"bot": "conservative"}), tmp_path / "warm"
    keys = [
        "agent.decide=generate",
        "agent.max_tokens=16",
        "optimizer.tune=full",
        "optimizer.learning_rate=0.02",
    ]
    command("trainer", *imitate(logs, tiny, warm, *keys, "updates=5"))
    command("trainer", *imitate(logs, tiny, warm, *keys, "updates=20"))
    assert [line["update"] for line in metrics(warm)] == list(range(1, 21))
    (config := tmp_path / "c.toml").write_text('game = "kuhn"\nupdates = 1\ngroups = 2\nagent.agent = "warm"')
    command("trainer", "run", config, "--out", tmp_path / "trained")
    assert metrics(tmp_path / "trained")[0]["invalid_rate"] < 0.3
    assert {
        call.decide for t in load_run(tmp_path / "trained/updates/000001").transcripts() for call in t.calls
    } == {"generate"}


def test_what_cannot_be_imitated_is_refused(tiny, tmp_path):
    logs, out = logs_of(tmp_path / "logs", {"bot": "nash"}, matches=2), tmp_path / "out"
    assert "no finished match that earned 9" in refusal(
        "trainer", *imitate(logs, tiny, out), "--min-reward=9"
    )
    assert "wrote no notes" in refusal("trainer", *imitate(logs, tiny, out, "agent.memory=reflection"))
    command("trainer", *imitate(logs, tiny, out, "updates=1"))
    other = logs_of(tmp_path / "other", {"bot": "nash"}, matches=2, seed=1)
    assert "learned from other matches" in refusal("trainer", *imitate(other, tiny, out))
