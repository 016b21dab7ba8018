"""What a streamed reply of a local model costs the event loop."""

import threading

import anyio
import pytest

from mage_sdk import Agent, LocalModel
from mage_sdk._internal import on_engine
from mage_sdk.engine.chat import Chat
from mage_sdk.support.detokenizer import IncrementalDetokenizer
from tests.support.families import FAMILIES, tokenizer_of

pytestmark = pytest.mark.anyio


async def test_a_reply_is_not_decoded_while_it_waits_for_the_engine(tiny, monkeypatch):
    decoded, released = [], threading.Event()
    monkeypatch.setattr(Chat, "create_text_reader", lambda *_: lambda reply: decoded.append(reply) or "")
    async with LocalModel(tiny) as model, anyio.create_task_group() as tasks:
        tasks.start_soon(on_engine, model, lambda engine: released.wait(60))
        await anyio.wait_all_tasks_blocked()
        async with Agent(model, decide="reply", max_tokens=4, retries=0).player().stream("Go.") as stream:
            await anyio.sleep(0.1)
            while_waiting = len(decoded)
            released.set()
            await stream.move()
    assert while_waiting == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_incremental_decoding_gives_the_complete_text_from_short_windows(family):
    def decode(ids):
        window_lengths.append(len(ids))
        return tokenizer.decode(ids)

    tokenizer, window_lengths = tokenizer_of(family), []
    ids = tokenizer.encode("You hold  K, café \U0001f600\U0001f600.\n " * 10, add_special_tokens=False)
    detokenizer, expected = IncrementalDetokenizer(decode), tokenizer.decode(ids)
    texts = [detokenizer.update(ids[:end]) for end in range(len(ids) + 1)]
    assert texts[-1] == expected and all(map(expected.startswith, texts))
    assert max(window_lengths) <= 8
