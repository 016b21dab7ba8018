"""A move's text, while it is written."""

import re
from dataclasses import replace

import anyio
import anyio.lowlevel
import pytest

from mage_sdk import Agent, Blocking, FunctionModel, MageError, Memory, ModelError, Question, Reflective
from tests.support.bicycles import Offer, call, stock
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio


def typist(*replies, hangs=False):
    """A model that writes these replies in turn, a character at a time, and lets a reader keep up."""
    queue = list(replies)

    async def write(request):
        reply = queue.pop(0)
        model.writing += 1
        try:
            for length in range(1, len(reply) + 1):
                if request.on_text:
                    request.on_text(reply[:length])
                for _ in range(6):
                    await anyio.lowlevel.checkpoint()
            if hangs:
                await anyio.sleep_forever()
        finally:
            model.writing -= 1
        return reply

    model = FunctionModel(write)
    model.writing = 0
    return model


async def read(player, **options):
    async with player.stream("Go.", **options) as stream:
        return [piece async for piece in stream], await stream.move()


@pytest.mark.parametrize(
    "reply",
    [
        "a < b, [x] é",
        "<think>SECRET</think>\n\na < b, [x] é\n",
        "<|channel|>analysis<|message|>SECRET<|end|><|start|>assistant"
        "<|channel|>final<|message|>a < b, [x] é",
        " [THINK]SECRET[/THINK]<|START_RESPONSE|>a < b, [x] é<|END_RESPONSE|>",
    ],
)
async def test_pieces_come_without_thinking_and_the_memory_is_as_after_act(reply):
    streaming, acting = (Agent(typist(reply), decide="reply").player() for _ in "12")
    pieces, move = await read(streaming)
    assert "".join(pieces) == move.action == "a < b, [x] é" and len(pieces) >= 6
    assert move == await acting.act("Go.") and streaming.memory == acting.memory


async def test_a_model_that_cannot_stream_gives_one_piece():
    pieces, move = await read(Agent(scripted("Ends in <")).player(), actions=["Ends in <"])
    assert pieces == [move.action] == ["Ends in <"]


async def test_the_text_starts_anew_after_a_tool_call_and_after_a_retry():
    model = typist(f"Wait. {call(colour='red')}", '{"price": 10}', '{"price": 87}')
    texts, fields = [], []
    async with Agent(model, tools=[stock]).player().stream("Go.", output=Offer) as stream:
        async for _ in stream:
            texts.append(stream.text)
            fields.append(stream.fields)
    assert (await stream.move()).value.price == 87
    assert fields[0] == {} and fields[-3:] == [{"price": 8}, {"price": 87}, {"price": 87}]
    last_of_each = [a for a, b in zip(texts, [*texts[1:], ""], strict=True) if not b.startswith(a)]
    assert last_of_each == ["Wait.", '{"price": 10}', '{"price": 87}']


@pytest.mark.parametrize("hangs", [True, False])
async def test_leaving_early_frees_the_request_and_changes_nothing(hangs):
    events, model = [], typist("Hello there", hangs=hangs)
    player = Agent(model, decide="reply").player(record=True, on_event=events.append)
    before = player.memory
    async with player.stream("Go.") as stream:
        assert await anext(stream) == "H"
        with pytest.raises(MageError, match="one call at a time"):
            player.observe("Hm.")
        await anyio.wait_all_tasks_blocked()  # without `hangs`, the model is done, and the reader is not
    assert model.writing == 0 and player.memory is before and "move" not in [e.kind for e in events]
    with pytest.raises(MageError, match="left before its end"):
        await stream.move()
    player.observe("It is free again.")


async def test_a_generator_that_streams_may_be_closed_by_another_task():
    """So a web server does when its client has gone, and a task group would not survive it."""
    model = typist("Hello", hangs=True)
    player = Agent(model, decide="reply").player()

    async def answer():
        async with player.stream("Go.") as stream:
            async for piece in stream:
                yield piece

    body = answer()
    with anyio.fail_after(60):
        assert await anext(body) == "H"
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(body.aclose)
    assert model.writing == 0 and player.memory == Memory()


async def test_errors_come_as_they_are_and_a_timeout_cancels():
    def fails(request):
        raise ModelError("down")

    with pytest.raises(ModelError, match=r"^down$"):
        await read(Agent(FunctionModel(fails)).player())
    model = typist("Hi", hangs=True)
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await read(Agent(model).player())
    assert model.writing == 0


async def test_the_block_may_go_on_with_the_player_once_it_has_its_move():
    player = Agent(typist("70", "95"), decide="reply").player()
    async with player.stream("Price?") as stream:
        assert (await stream.move()).action == "70"
        assert (await player.reject("too low")).action == "95"
    assert stream.text == "70" and len(player.memory.turns) == 2


async def test_a_strategys_own_calls_are_not_shown_and_parallel_ones_are_not_mixed():
    class PlanAndVote(Reflective):
        async def move(self, conversation, question):
            async def vote():
                answers.append(await conversation.ask(replace(question, temperature=0.5)))

            await conversation.ask(Question("Plan."))
            answers = []
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(vote)
                tasks.start_soon(vote)
            return max(answers, key=lambda answer: answer.move.action)

    agent = Agent(typist("SECRET", "aaaa", "bbbb"), decide="reply", strategy=PlanAndVote())
    pieces, move = await read(agent.player())
    assert move.action == "bbbb" and re.fullmatch("a*bbbb", "".join(pieces))


@pytest.mark.parametrize("before", ["Mind the {gap}: ", '{"price": 81} is too low. '])
async def test_the_fields_are_those_of_the_object_that_gives_the_move(before):
    async with Agent(typist(before + '{"price": 90}')).player().stream("Go.", output=Offer) as stream:
        assert (await stream.move()).value.price == 90 and stream.fields == {"price": 90}


async def test_two_tasks_may_wait_for_one_stream():
    player = Agent(typist("<think>For long.</think>Hello"), decide="reply").player()
    with anyio.fail_after(5):
        async with player.stream("Go.") as stream, anyio.create_task_group() as tasks:
            tasks.start_soon(stream.move)
            tasks.start_soon(stream.move)
    assert len(player.memory.turns) == 1


async def test_the_reader_gets_what_is_no_exception_too():
    class Stop(BaseException):
        """An exception that `except Exception` does not catch."""

    async def stops():
        raise Stop

    with pytest.raises(Stop), anyio.fail_after(5):
        await read(Agent(scripted(call("stops")), tools=[stops]).player())


def test_closing_the_blocking_ends_its_streams():
    blocking = Blocking()
    player = blocking.player(Agent(typist("Hello", hangs=True)))
    with pytest.raises(MageError, match="closed"), player.stream("Go.") as stream:
        blocking.close()
        stream.move()


def test_without_await():
    with Blocking() as blocking:
        model = typist("Hello", "Never", hangs=False)
        player = blocking.player(Agent(model, decide="reply"))
        with player.stream("Go.", timeout=60) as stream:
            assert "".join(stream) == stream.text == stream.move().action == "Hello"
        with player.stream("Again.") as stream:
            next(iter(stream))
        assert len(player.memory.turns) == 1 and model.writing == 0
