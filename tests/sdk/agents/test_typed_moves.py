"""A move whose value is a checked instance of a pydantic model."""

import json
from math import inf

import pytest
from pydantic import BaseModel, RootModel

from mage_sdk import Agent, Blocking, MageError, Reply
from tests.support.bicycles import Offer
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "reply",
    [
        '{"price": 95, "words": "a } b"}',
        'Here:\n```json\n{"price": "95", "words": "a } b"}\n```\nEnjoy.',
        '<think>{"price": 81}</think>{"price": 90} is too low. {"price": 95, "words": "a } b"}',
        '{"price": 95, "words": "a } b"}\n<thinking>Or {"price": 81}</thinking>',
        Reply('{"price": 95, "words": "a } b"}      ', "function", truncated=True),
    ],
)
async def test_the_last_object_of_a_reply_is_its_value(reply):
    model = scripted(reply, chooses=True)
    move = await Agent(model).player("Sell.").act("How much?", output=Offer)
    assert move.value == Offer(price=95, words="a } b") == Offer.model_validate_json(move.action)
    (request,) = model.requests
    assert request.schema["properties"]["price"] == {"maximum": 120, "minimum": 80, "type": "integer"}
    assert request.choices is None
    assert request.messages[0].content.endswith(json.dumps(request.schema))


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
@pytest.mark.parametrize("words", ["Use <thinking> tags.", "a <think>b</think> c", "a </think> b"])
async def test_a_marker_of_thinking_in_a_string_is_text(thought, words):
    model = scripted(thought + json.dumps({"price": 95, "words": words}))
    assert (await Agent(model).player().act("?", output=Offer)).value == Offer(price=95, words=words)


async def test_an_object_in_thinking_that_never_ends_is_no_value():
    assert (await Agent(scripted('<think>{"price": 95}')).player().act("?", output=Offer)).value is None


async def test_a_failed_check_is_a_retry_with_its_reason():
    cut = Reply('{"price": 9', "function", truncated=True)
    model = scripted('{"price": 10, "words": 3}', "Ninety.", cut, '{"price": 90}', '{"price": 99}', "No.")
    player = Agent(model, retries=4).player()
    assert (await player.act("How much?", output=Offer)).value.price == 90
    assert (await player.reject("aim higher")).value.price == 99
    assert [r.messages[-1].content.removeprefix("Your reply is invalid: ") for r in model.requests[1:]] == [
        "price: Input should be greater than or equal to 80; "
        "words: Input should be a valid string. Try again.",
        "Invalid JSON: expected ident at line 1 column 2. Try again.",
        "it was cut off at the length limit. Try again.",
        "aim higher. Try again.",
    ]
    move = await player.act("And now?", output=Offer)
    assert (move.action, move.value) == (None, None)


@pytest.mark.parametrize(
    "template", ["{}", "```json\n{}\n```", "See [1]:\n```\n{}```\nDone.", "[Answer]\n```\n{}\n```"]
)
@pytest.mark.parametrize(
    ("annotation", "source", "expected"),
    [
        (list[Offer], '[{"price": 80}, {"price": 81}]', [Offer(price=80), Offer(price=81)]),
        (list[Offer] | None, '[{"price": 80}]', [Offer(price=80)]),
        (list[str], '["```a```", "a\nb"]', ["```a```", "a\nb"]),
        (dict[str, int], "{}", {}),
        (dict[str, dict], '{"it\'s": {"a": 1}}', {"it's": {"a": 1}}),
        (int, "7", 7),
    ],
)
async def test_an_output_may_be_any_json_value_in_a_code_fence(template, annotation, source, expected):
    move = await Agent(scripted(template.format(source))).player().act("?", output=RootModel[annotation])
    assert move.value.root == expected


class Quote(BaseModel):
    price: float
    limit: float = inf
    words: str = ""


@pytest.mark.parametrize("price", ["NaN", "Infinity", "-Infinity", "1e999", '"NaN"', '"-inf"'])
async def test_a_non_finite_number_is_a_retry(price):
    model = scripted(f'[{{"price": {price}}}]', '[{"price": 90, "words": "NaN"}]')
    move = await Agent(model).player().act("?", output=RootModel[list[Quote]])
    assert move.value.root == [Quote(price=90, words="NaN")]


async def test_a_wrong_output_is_refused():
    player = Agent(scripted()).player()
    for output in (Offer(price=90), BaseModel):
        with pytest.raises(MageError, match="output must be a pydantic model's class"):
            await player.act("?", output=output)
    with pytest.raises(MageError, match="listed actions or an output, not both"):
        await player.act("?", ["a"], output=Offer)


def test_without_await():
    with Blocking() as blocking:
        player = blocking.player(Agent(scripted('{"price": 90}')))
        assert player.act("?", output=Offer, timeout=60).value == Offer(price=90)
        assert (player.usage.calls, player.usage.prompt_tokens, player.usage.cost) == (1, None, None)
