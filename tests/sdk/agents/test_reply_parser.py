"""Markers count only where a model's format puts them, whether a reply is complete or streamed."""

import json
from random import Random

import anyio
import anyio.lowlevel
import pytest
from pydantic import BaseModel

from mage_sdk import Agent, FunctionModel, parse_action
from mage_sdk.agents.replies import read_note
from mage_sdk.messages import ToolCall
from mage_sdk.support.markers import FAMILIES
from mage_sdk.support.partial_json import PartialObjectDecoder
from mage_sdk.support.reply_parser import ReplyParser, parse_reply
from mage_sdk.support.thinking import join_thinking, split_thinking
from mage_sdk.tools.plain import write_calls
from tests.support.bicycles import call

pytestmark = pytest.mark.anyio
CALL = '<tool_call>{"name": "echo", "arguments": {"text": "a"}}</tool_call>'
FRAGMENTS = [
    *(marker for family in FAMILIES for marker in (family.opening, family.closing)),
    *["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "word "] * 3,
    *("<function=echo>", "<parameter=text>", "</parameter>", "</function>", "<tool_response>"),
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|channel|>final <|constrain|>json<|message|>"),
    *("<action>", "</action>", "Action: ", '{"text": ', "```", "```json\n", "NaN", "x" * 130, " " * 40),
    *"{}[]\"'`\\,:<>\t\r\0é\u200b\U0001f600",
]
THINKING_PREFIXES = ["", '<think>\nUse {"a\n</think>\n\n', "Let me see.\n</think>\n\n", "[THINK]`[/THINK]"]


class Note(BaseModel):
    text: str


def generate_text(random):
    return "".join(random.choices(FRAGMENTS, k=random.randint(1, 12)))


def generate_prefixes(text, random):
    end, max_chunk_length = 0, random.choice([1, 3, 20])
    while end < len(text):
        end += random.randint(1, max_chunk_length)
        yield text[:end]


async def play_move(replies, random=None, **options):
    """Return the move, the texts that `echo` received, and the stream. Without `random`, do not stream."""

    async def echo(text: str):
        received.append(text)

    async def write(request):
        reply = next(remaining_replies, "Done.")
        for prefix in generate_prefixes(reply, random) if request.on_text else ():
            request.on_text(prefix)
            await anyio.lowlevel.checkpoint()
        return reply

    received, remaining_replies = [], iter(replies)
    player = Agent(FunctionModel(write), tools=[echo], decide="reply").player()
    if random is None:
        return await player.act("Go.", **options), received, None
    async with player.stream("Go.", **options) as stream:
        async for _ in stream:
            assert isinstance(stream.fields, dict)
    return await stream.move(), received, stream


@pytest.mark.parametrize(
    "text",
    [
        "Use <reasoning>why</reasoning> tags",
        "Use this format:\n<reasoning>\nwhy\n</reasoning>\nThanks.",
        "Qwen starts with <think> and then reasons.",
        "There are two. </think> ends it. <think> starts it.",
        'It ends with </think>, or "</think>", or `</think>`.',
        "Example:\n```xml\n</think>\n" + CALL + "\n```\nThat is all.",
        '{"a": ["b</think>", "\n<tool_call>{}"]}',
        '"b</think>"',
        "A <tool_call> tag, or <function=echo>, starts a call.",
        f"You would write {CALL} to call it.",
        f"Write `{CALL}`",
        f"Hm.\n<think>\n{CALL}\n</think>\nNo.",
        "It has <|END_RESPONSE|> and <|constrain|>json in it.",
    ],
)
@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_markers_in_prose_code_and_json_are_text(thinking, text):
    move, received, stream = await play_move([thinking + text], Random(0))
    assert (move.action, stream.text, received) == (text, text, [])


@pytest.mark.parametrize(
    ("reply", "call_count"),
    [
        (f"Let me check {CALL}", 1),
        (f"Let me check {CALL} {CALL}\nIt is 9.", 2),
        (f"It's in [0, 1), with a ` too.\n{CALL}", 1),
        (f"```\ncode\n```\n{CALL}", 1),
        (f"No ```json fence, as in [the docs, '90s style].\n</think>\n{CALL}", 1),
        (f"No <think> tag is needed.\n{CALL}", 1),
        (f"Maybe:\n{CALL}\n</think>\n{CALL}", 1),
        (CALL.removesuffix("</tool_call>") + CALL, 2),
        (f'Board: [X, " , O]\n{CALL}', 1),
        (f"A stray ` tick. {CALL}", 1),
        (f"Hm.\n<think>\nMaybe:\n{CALL}", 0),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_call_after_prose_is_run(reply, call_count):
    assert (await play_move([reply]))[1] == ["a"] * call_count


@pytest.mark.parametrize(
    "thought",
    [
        "Maybe <action>pass</action>? ",
        "Wait, pass is safer.\n  ",
        '"Hmm, tempting.',
        'It starts with {"action": "pa\n',
        'Board: [X, " , O]\n',
        "In [0, 1), 'tis likely.",
        "A stray ` tick.",
        "```python\nx = 1\n```\n",
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "THOUGHT</think>bet",
        'THOUGHT</think>\n{"action": "bet"}',
        "<think>\n\n</think>\n\nTHOUGHT\n</think>\nbet",
        "Sure.\n<thinking>THOUGHT</thinking>\n<action>bet</action>",
        "<action>bet</action>\n<reasoning>THOUGHT</reasoning>",
        "bet\n<reasoning>THOUGHT</reasoning>",
        "<action>bet</action>. <think>THOUGHT",
    ],
)
def test_the_content_of_thinking_does_not_change_the_action(template, thought):
    assert parse_action(template.replace("THOUGHT", thought), ["bet", "pass"]) == "bet"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("I lost.\n<think>Why?</think>Bet less.", "I lost.\nBet less."),
        ("Bet less. <thinking>Or should I", "Bet less."),
        ("Use <reasoning>why</reasoning> tags.", "Use <reasoning>why</reasoning> tags."),
    ],
)
def test_an_untagged_note_excludes_thinking_that_follows_prose(answer, expected):
    assert read_note(answer, "Reflect.", needs_tags=False) == expected


def test_a_call_after_an_unclosed_quote_is_never_part_of_the_streamed_answer():
    parser = ReplyParser()
    for prefix in generate_prefixes(f'Board: [X, " , O] or ` {CALL}', Random(0)):
        parser.update(prefix)
        assert "<" not in parser.answer_before_calls


def test_separate_reasoning_cannot_close_its_own_block():
    assert split_thinking(join_thinking("End with\n</think>SECRET", "Hi")).answer == "Hi"


def test_the_parse_does_not_depend_on_chunk_boundaries():
    random = Random(0)
    for _ in range(2000):
        reply, parser, answer = generate_text(random), ReplyParser(), ""
        for prefix in generate_prefixes(reply, random):
            parser.update(prefix)
            # Only a closing marker whose opening was in the chat template retracts text.
            assert parser.answer.startswith(answer) or parser.thought is not None, reply
            answer = parser.answer.strip() and parser.answer
        parser.update(reply, is_final=True)
        expected = parse_reply(reply)
        for name in ("thought", "answer", "unclosed", "calls", "inline_thinking"):
            assert getattr(parser, name) == getattr(expected, name), reply


async def test_a_streamed_reply_gives_the_move_text_and_calls_of_the_complete_reply():
    random = Random(1)
    for _ in range(60):
        replies = [generate_text(random)]
        expected_move, expected_received, _ = await play_move(replies)
        move, received, stream = await play_move(replies, random)
        assert (move, received, stream.text) == (expected_move, expected_received, move.action), replies


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_any_string_survives_as_a_tool_argument_and_as_a_typed_field():
    random = Random(2)
    for index in range(300):
        text, thinking = generate_text(random), random.choice(THINKING_PREFIXES)
        source = json.dumps({"text": text}, ensure_ascii=random.random() < 0.5)
        tool_call = random.choice(
            [call("echo", text=text), write_calls([ToolCall(name="echo", arguments=source)])]
        )
        answer = random.choice(["{}", "Here: {} Enjoy.", "```json\n{}\n```"]).format(source)
        replies = [thinking + tool_call, thinking + answer]
        move, received, stream = await play_move(replies, None if index % 10 else random, output=Note)
        assert (received, move.value) == ([text], Note(text=text)), replies
        assert stream is None or stream.fields == {"text": text}


def test_partial_fields_grow_into_the_complete_object():
    random = Random(3)
    for _ in range(200):
        text = generate_text(random)
        expected = {"text": text, "items": [{text: [-1.5e-7, None, True]}, [], 12], "empty": {}}
        source = json.dumps(expected, ensure_ascii=random.random() < 0.5, indent=random.choice([None, 2]))
        decoder, snapshots = PartialObjectDecoder(), []
        for prefix in generate_prefixes(f'{{"old": 1}} is wrong. {source}', random):
            decoder.update(prefix)
            snapshots.append((fields := decoder.get_fields(), repr(fields)))
            assert text.startswith(fields.get("text", ""))
        assert snapshots[-1][0] == expected
        assert all(repr(fields) == original for fields, original in snapshots)
