"""Replies that are led into their tags, on a model that knows nothing of the format."""

import re

import anyio
import pytest
from transformers import AutoTokenizer

from mage_sdk import Agent, FunctionModel, LocalModel, MageError, Message, MetaEpisode, Reflection, Request
from mage_sdk.engine.chat import Chat
from tests.support.commands import command, refusal
from tests.support.tiny import CHATML, END, build_model, plain_logprobs, plain_model
from tests.support.training import metrics, small_run

THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


def led(folder, written, **options):
    """The reply of a model that would write these pieces, with None for its end token, and all its tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat, request = Chat(tokenizer, [END], 2048), Request([Message(role="user", content="Go.")], **options)
    generation = chat.begin(request, "policy", None)
    for piece in written:
        for token in [END] if piece is None else tokenizer.encode(piece):
            assert not generation.done and token in (generation.allowed or [token])
            generation.accept(token, -1.0)
    assert generation.done and len(generation.tokens) <= generation.longest
    reply = chat.reply(request, generation)
    return reply, tokenizer.decode(reply.message.token_ids)


@pytest.mark.parametrize(
    ("think", "written", "text", "kept"),
    [
        (0, ["bet"], "<action>bet</action>", None),
        (2, ["K", "J", "pass"], "KJ\n<action>pass</action>", None),
        (50, ["K <action>", "bet"], "K <action>bet</action>", None),
        (
            50,
            ["K", None, "bet"],
            "K\n<action>bet</action>",
            "K<|im_end|>\n<|im_start|>assistant\n<action>bet</action>",
        ),
    ],
)
def test_an_action_follows_reasoning_that_is_absent_cut_off_tagged_or_ended(tiny, think, written, text, kept):
    reply, tokens = led(tiny, written, tag="action", think=think, choices=["pass", "bet"])
    assert (reply.text, reply.choice, reply.truncated, tokens) == (text, written[-1], False, kept or text)


@pytest.mark.parametrize(
    ("written", "note", "truncated"),
    [(["bet", None], "bet", False), (["bet</remark>"], "bet", False), (["K"] * 20, "K" * 20, True)],
)
def test_a_note_is_closed_once_whether_it_ends_closes_itself_or_is_cut_off(tiny, written, note, truncated):
    reply, tokens = led(tiny, ["Q", *written], tag="remark", think=1, max_tokens=20)
    assert reply.text == tokens == f"Q\n<remark>{note}</remark>" and reply.truncated == truncated


def test_a_tag_inside_thinking_is_only_talk_and_the_thinking_is_closed(tmp_path):
    folder = build_model(tmp_path, template=THINKING)
    think = len(AutoTokenizer.from_pretrained(folder).encode("<action>")) + 1
    reply, tokens = led(folder, ["<action>", "K", "bet"], tag="action", think=think, choices=["pass", "bet"])
    assert reply.text == "<think><action>K\n</think>\n<action>bet</action>"
    assert tokens.split() == ["<action>K", "</think>", "<action>bet</action>"]


@pytest.mark.parametrize("game", ["kuhn", "tictactoe"])
def test_a_random_model_plays_and_writes_notes_with_the_probabilities_of_a_plain_pass(tiny, game):
    async def play():
        async with LocalModel(tiny, dtype="float32") as model:
            agent = Agent(
                model, decide="lead", max_tokens=5, memory="both", reflection=Reflection(max_tokens=6)
            )
            return await MetaEpisode(game, [agent, "random"], episodes=2).run()

    match, plain = anyio.run(play), plain_model(tiny)
    assert {(call.kind, call.decide, call.fault) for call in match.calls} == {
        ("play", "lead", None),
        ("reflect", "lead", None),
    }
    for call, prompt in zip(match.calls, match.prompt_ids(), strict=True):
        tag = "action" if call.kind == "play" else "remark"
        assert re.search(rf"<{tag}>\s*{re.escape(call.action)}\s*</{tag}>$", call.reply)
        assert call.logprobs == pytest.approx(plain_logprobs(plain, prompt, call), abs=1e-4)


def test_only_the_tokens_that_were_drawn_are_trained(tiny, tmp_path):
    keys = [
        "updates=1",
        "agent.memory=reflection",
        "agent.decide=lead",
        "agent.max_tokens=3",
        "agent.reflection={think=2, max_tokens=4}",
    ]
    command("trainer", *small_run(tiny, tmp_path, *keys))
    (row,) = metrics(tmp_path)
    calls = [
        call for match in metrics(tmp_path / "updates/000001", "matches.jsonl") for call in match["calls"]
    ]
    assert row["decisions"] == sum(logprob != 0 for call in calls for logprob in call["logprobs"])
    assert row["logprob_gap"] < 1e-4 and row["reflections"]


@pytest.mark.parametrize("settings", [{"decide": "lead"}, {"reflection": {"think": 0}}])
def test_a_model_that_cannot_be_led_is_refused(settings):
    with pytest.raises(MageError, match="only a local model can be led"):
        Agent(FunctionModel(str, chooses=True), **settings)


def test_a_served_player_is_refused_before_any_call(server, tmp_path):
    keys = [f"--set=players.me.{key}" for key in ("model=m", f"base_url={server.url}", "decide=lead")]
    said = refusal("arena", "run", "--game=kuhn", "--bot=nash", *keys, "--out", tmp_path)
    assert "only a local model can be led" in said and not server.requests


@pytest.mark.parametrize(("wording", "repeats"), [("v1", False), ("v2", True)])
def test_a_retry_in_version_2_repeats_the_format_and_the_actions(wording, repeats):
    told, replies = [], iter(["Hmm.", "<action>up</action>", "<action>down</action>"])

    def answer(request):
        told.append(request.messages[-1].content)
        return next(replies)

    async def play():
        player = Agent(FunctionModel(answer), wording=wording).player()
        await player.act("A door.", ["up", "down"])
        await player.reject("it is locked")

    anyio.run(play)
    rest = (
        "\nReason briefly, then write your action between <action> and </action>.\nActions: up, down"
        * repeats
    )
    reasons = ("it names no legal action", "it is locked")
    assert told[1:] == [f"Your reply is invalid: {reason}. Try again.{rest}" for reason in reasons]
