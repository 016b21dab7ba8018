"""A bicycle seller who haggles with each customer, and remembers them.

    uvicorn --app-dir examples shop:app

docs/embedding.md lists its routes and its settings.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from anyio.to_thread import run_sync
from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi import Path as InPath
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from shop_store import Conflict, Customer, Store

from arena import Recorder
from mage_sdk import Agent, LocalModel, MageError, Memory, ModelError, Playbook, Reflection, ServedModel

ASKING, FLOOR, COST = 120, 80, 60
PERSONA = "You are a dry-witted seller of used bicycles, who is fond of regular customers."
RULES = f"Each bicycle is priced at ${ASKING}. Haggle in one or two sentences."


def stock(kind: Literal["city", "racing", "cargo"]) -> int:
    """Count the bicycles of one kind that are left."""
    return {"city": 12, "racing": 3, "cargo": 1}[kind]


class Offer(BaseModel):
    reply: str
    price: int = Field(ge=FLOOR, le=ASKING)  # it holds, whatever the model is talked into


class Said(BaseModel, extra="forbid"):
    turn: int = Field(ge=1)
    """One more than the last that was answered. Sending that one again gives its answer again."""
    text: str = Field(default="", max_length=1000)
    decision: Literal["buy", "leave"] | None = None


class Answer(BaseModel):
    turn: int = 0
    reply: str = ""
    price: int = ASKING
    """What `buy` costs now, or has just cost."""
    sale: str | None = None


@dataclass
class Shop:
    agent: Agent
    store: Store
    recorder: Recorder


@asynccontextmanager
async def open_shop(app: FastAPI) -> AsyncIterator[None]:
    name = os.environ.get("SHOP_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    url, data = os.environ.get("SHOP_BASE_URL"), Path(os.environ.get("SHOP_DATA", "runs/shop"))
    playbook = Playbook.load(os.environ.get("SHOP_PLAYBOOK", Path(__file__).with_name("shop_playbook.md")))
    async with (
        ServedModel(name, base_url=url, patience=60) if url else LocalModel(name, cache_mb=1024) as model
    ):
        agent = Agent(
            model,
            system=PERSONA,
            tools=[stock],
            playbook=playbook,
            max_tokens=64,
            reflection=Reflection(max_tokens=48),
        )
        seller = f"seller-{playbook.id}"  # with other lessons, it is another agent
        recorder = Recorder(data / "recording", agent, name=seller, reward_range=(0, ASKING - COST))
        app.state.shop = Shop(agent, Store(data / "customers.sqlite"), recorder)
        yield


app = FastAPI(title="The bicycle shop", lifespan=open_shop)
OpenShop = Annotated[Shop, Depends(lambda: app.state.shop)]
Name = Annotated[str, InPath(max_length=100)]


@app.post("/customers/{name}/turns")
async def take_turn(name: Name, said: Said, shop: OpenShop) -> AsyncIterator[Answer | dict[str, str]]:
    """Sends JSON lines: a `draft` as the seller's words grow, and then the answer or an `error`."""
    customer = await run_sync(shop.store.read, name)
    if customer.said == said.model_dump_json():  # the answer was lost on its way
        yield Answer.model_validate_json(customer.answer)
        return
    player = shop.agent.player(RULES, recall=Memory.model_validate_json(customer.memory), record=True)
    answer = Answer(turn=said.turn, price=customer.price or ASKING)

    def save() -> None:
        with shop.store.changing(name, customer) as write:
            if said.decision:
                episode = shop.recorder.add(player.last_episode, subject=name, tags={"end": said.decision})
                answer.sale = episode if said.decision == "buy" else None
            price, memory = None if said.decision else answer.price, player.memory.model_dump_json()
            write(Customer(said.turn, said.model_dump_json(), answer.model_dump_json(), price, memory))

    try:
        if said.turn != customer.turn + 1:
            raise Conflict(f"the next turn is {customer.turn + 1}")
        if said.decision == "buy":  # what it earns is known only once it is paid for
            answer.reply = f"Sold for ${answer.price}."
            await player.end_episode(None, answer.reply)
        elif said.decision == "leave":
            answer.reply = "Another time."
            await player.end_episode(0, "The customer left without buying.")
        else:
            heard = f"The customer says: {json.dumps(said.text, ensure_ascii=False)}"
            async with player.stream(heard, output=Offer) as stream:
                async for _ in stream:
                    yield {"draft": str(stream.fields.get("reply", ""))}
                offer = (await stream.move()).value
            if offer:
                answer.reply, answer.price = offer.reply, offer.price
            else:
                answer.reply = f"The price is ${answer.price}."
                player.observe(f"That was not sent. The customer was told: {answer.reply}")
        await run_sync(save)
        yield answer
    except Conflict as conflict:
        yield {"error": str(conflict)}
    except ModelError:
        yield {"error": "the seller gave no answer; send this turn again"}


@app.get("/customers/{name}")
def last_answer(name: Name, shop: OpenShop) -> Answer:
    return Answer.model_validate_json(shop.store.read(name).answer)


@app.delete("/customers/{name}")
def forget(name: Name, shop: OpenShop) -> dict[str, object]:
    with shop.store.deleting(name):
        erased = shop.recorder.erase(name)
    return {"episodes": erased, "lessons": erased.lessons}


@app.put("/sales/{sale}", status_code=204)
def settle(sale: str, paid: Annotated[int, Body(embed=True, ge=0, le=ASKING)], shop: OpenShop) -> None:
    """Days later, perhaps. After a return, `paid` is 0."""
    try:
        shop.recorder.reward(sale, max(paid - COST, 0))
    except MageError:
        raise HTTPException(404, "there is no such sale") from None


@app.exception_handler(RequestValidationError)
def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and fails on one that is not valid Unicode."""
    return JSONResponse({"detail": [{"loc": e["loc"], "msg": e["msg"]} for e in error.errors()]}, 422)
