"""A streamed reply gives what its whole form gives, however a gateway fragments it."""

import json
from itertools import accumulate, chain, pairwise
from random import Random

import pytest

from mage_sdk import Agent, ServedModel
from mage_sdk.models.served.chunks import MAX_COPIES_PER_CHARACTER, ChatChunks
from mage_sdk.models.served.completion import Completion
from tests.support.server import chunk, completion, events

TEXTS = ["red", "{}", "null", '}{"colour": "', "aaaa", "é\U0001f6b2", "two\nlines", "\\", " "]
QUIRKS = [
    "none",
    "repeated id",
    "repeated name",
    "repeated id and name",
    "split name",
    "placeholder first",
    "placeholder last",
    "final snapshot",
    "cumulative",
    "repeated at another index",
    "arguments at another index",
    "index per fragment",
    "id per fragment",
    "one index",
    "no index",
    "interleaved",
]


def split_text(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, min(len(text), 8))))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def build_delta(index, id_=None, name=None, arguments=None):
    return {"index": index, "id": id_, "function": {"name": name, "arguments": arguments}}


def fragment_call(call, index, quirk, rng):
    id_, name, arguments = call["id"], call["function"]["name"], call["function"]["arguments"]
    index = {"one index": 0, "no index": None}.get(quirk, index * 100)
    fragments, placeholder = split_text(arguments, rng), rng.choice(["{}", "null", {}])
    fragments = {
        "placeholder first": [placeholder, *fragments],
        "placeholder last": [*fragments, placeholder],
        "final snapshot": [*fragments, arguments],
        "cumulative": list(accumulate(fragments)),
    }.get(quirk, fragments)
    head = [build_delta(index, id_, name, "")]
    if quirk == "split name":
        head = [build_delta(index, id_, name[:2]), build_delta(index, None, name[2:])]
    tail = [build_delta(index + 1, id_, name, arguments)] if quirk == "repeated at another index" else []
    headers = {
        "repeated id": lambda n: (index, id_, None),
        "repeated name": lambda n: (index, None, name),
        "repeated id and name": lambda n: (index, id_, name),
        "arguments at another index": lambda n: (index + 1, id_, None),
        "index per fragment": lambda n: (index + 1 + n, id_, name),
        "id per fragment": lambda n: (index, f"{id_}-{n}", None),
    }.get(quirk, lambda n: (index, None, None))
    return [*head, *(build_delta(*headers(n), fragment) for n, fragment in enumerate(fragments)), *tail]


def fragment_reply(answer, quirk, rng):
    (choice,) = answer[1]["choices"]
    message = choice["message"]
    calls = [fragment_call(call, n, quirk, rng) for n, call in enumerate(message.get("tool_calls", ()))]
    deltas = list(chain(*calls))
    if quirk == "interleaved":
        positions = [(n, delta) for call in calls for n, delta in enumerate(call)]
        deltas = [delta for _, delta in sorted(positions, key=lambda pair: pair[0])]
    texts = [(key, message[key]) for key in ("reasoning_content", "content") if key in message]
    return [
        *(chunk(**{key: fragment}) for key, text in texts for fragment in split_text(text, rng)),
        *(chunk(tool_calls=[delta]) for delta in deltas),
        *[chunk(choice["finish_reason"])] * rng.randint(1, 2),
        {"choices": [], "usage": answer[1]["usage"]},
    ]


def generate_reply(rng):
    calls = [
        {
            "id": f"call_{n}",
            "function": {
                "name": rng.choice(["lookup", "reserve"]),
                "arguments": json.dumps(
                    rng.choice([{}, *({"text": text} for text in TEXTS)]), ensure_ascii=False
                ),
            },
        }
        for n in range(rng.randint(1, 3))
    ]
    content, reasoning = ("".join(rng.choices(TEXTS, k=3)) for _ in range(2))
    return completion(content, "tool_calls", reasoning_content=reasoning, tool_calls=calls)


def assemble(chunks):
    assembler = ChatChunks(lambda text: None)
    for each in chunks:
        assembler.add(json.dumps(each))
    return assembler.build_completion()


def assemble_calls(*deltas):
    assembled = assemble([*(chunk(tool_calls=[delta]) for delta in deltas), chunk("tool_calls")])
    return [(call.name, call.arguments) for call in assembled.tool_calls]


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_fragmented_reply_equals_the_whole_reply(quirk):
    for seed in range(100):
        answer = generate_reply(rng := Random(seed))
        whole = Completion.of(answer[1])
        assert len(whole.tool_calls) == len(answer[1]["choices"][0]["message"]["tool_calls"])
        assert assemble(fragment_reply(answer, quirk, rng)) == whole, seed


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_fragmented_reply_runs_the_same_tools_and_gives_the_same_move(server):
    def lookup(text: str = ""):
        executed.append(("lookup", text))

    def reserve(text: str = ""):
        executed.append(("reserve", text))

    async with ServedModel("m", base_url=server.url, attempts=1) as model:
        agent = Agent(model, tools=[lookup, reserve])
        for seed, quirk in enumerate(QUIRKS):
            answers = [generate_reply(rng := Random(seed)), completion("<action>bet</action>")]
            outcomes = []
            for form in (answers, [events(fragment_reply(answer, quirk, rng)) for answer in answers]):
                server.answer_in_turn(*form)
                executed, player = [], agent.player()
                async with player.stream("Go.", ["pass", "bet"]) as stream:
                    outcomes.append((await stream.move(), executed, player.memory))
            assert outcomes[0] == outcomes[1] and outcomes[0][0].action == "bet" and executed, quirk


@pytest.mark.parametrize(("id_", "second_index"), [(None, 0), (None, 1), ("call_0", 1)])
def test_distinct_calls_stay_distinct_without_distinct_ids(id_, second_index):
    first, second = (
        build_delta(0, id_, "roll", '{"n": 1}'),
        build_delta(second_index, id_, "roll", '{"n": 2}'),
    )
    assert assemble_calls(first, second) == [("roll", '{"n": 1}'), ("roll", '{"n": 2}')]


@pytest.mark.parametrize("fragments", [["{}", '{"n": 1'], ['{"n": 1}', '{"n": 2}'], ["[1]"]])
def test_malformed_arguments_are_not_replaced_by_valid_ones(fragments):
    ((_, arguments),) = assemble_calls(*(build_delta(0, "a", "roll", fragment) for fragment in fragments))
    assert arguments.endswith("".join(fragments).removeprefix("{}"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("null", "{}"), (None, "{}"), (" ", "{}"), ('{}{"n": 1}', '{"n": 1}'), ({"n": 1}, '{"n": 1}')],
)
def test_a_whole_reply_is_normalized_as_a_stream_is(arguments, expected):
    call = {"id": "a", "function": {"name": "roll", "arguments": arguments}}
    (parsed,) = Completion.of(completion(None, tool_calls=[call, call])[1]).tool_calls
    assert [(parsed.name, parsed.arguments)] == assemble_calls(call) == [("roll", expected)]


def test_the_text_passed_to_on_text_is_linear_in_the_reply():
    lengths = []
    assembler, data = ChatChunks(lambda text: lengths.append(len(text))), json.dumps(chunk(content="word"))
    for _ in range(10_000):
        assembler.add(data)
    assert lengths[:1000] == list(range(4, 4004, 4)) and lengths[-1] > 39_900
    assert sum(lengths) <= MAX_COPIES_PER_CHARACTER * 40_000
