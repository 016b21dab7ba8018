"""The cache of the layers below an adapter, against plain peft."""

import gc
import weakref

import anyio
import pytest
import torch

from mage_sdk import LocalModel, Message, Request
from mage_sdk.engine.loading import load_backend
from mage_sdk.engine.lora.adapter import read_adapter
from mage_sdk.engine.settings import LocalSettings
from tests.support.tiny import build_adapter, build_model, plain_logprobs, plain_model

ROW = list(range(3, 15))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("base"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """By their first layer."""
    folders = [tmp_path_factory.mktemp("lora") for _ in range(3)]
    for first, folder in enumerate(folders):
        build_adapter(base, folder, first, target_modules=rf".*\.[{first}-2]\..*_proj")
    return folders


def asked(seed):
    return Request([Message(role="user", content="pass bet")], max_tokens=4, seed=seed)


def with_frozen_cache(base, slots):
    network = load_backend(base, LocalSettings(dtype="float32", device="cpu"))
    network.frozen_slots = slots
    return network


@torch.no_grad()
def check_row(network, base, adapter):
    with network.using(read_adapter(adapter)):
        found = network.logits(network.states([ROW], [range(len(ROW))]), None)
    expected = plain_model(base, adapter)(input_ids=torch.tensor([ROW])).logits[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0)])
def test_adapters_of_any_depths_and_the_base_share_an_engine(base, adapters, order):
    players = [None, *(adapters[first] for first in order)]

    async def main():
        async with LocalModel(base, dtype="float32", device="cpu") as model:
            views = {player: model.with_adapter(player) if player else model for player in players}
            return [(p, await view.complete(asked(seed))) for seed in (0, 1) for p, view in views.items()]

    plain = {player: plain_model(base, player) for player in players}
    for player, reply in anyio.run(main):
        expected = plain_logprobs(plain[player], reply.prompt_ids, reply)
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_row_that_is_longer_than_the_cache_is_trained_without_it(base, adapters):
    check_row(with_frozen_cache(base, len(ROW) - 1), base, adapters[2])


def test_a_pass_that_breaks_off_leaves_nothing_stale(base, adapters):
    network = with_frozen_cache(base, 50)
    with network.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        check_row(network, base, adapters[2])
    check_row(network, base, adapters[2])


def test_closing_frees_the_model_without_waiting_for_a_collection(base, adapters):
    async def main():
        async with LocalModel(base, device="cpu").with_adapter(adapters[2]) as model:
            await model.complete(asked(0))
            return weakref.ref(model._engine.backend)

    gc.disable()
    try:
        assert anyio.run(main)() is None
    finally:
        gc.enable()
