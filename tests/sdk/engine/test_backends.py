"""How a backend is chosen, and how a user's own is given."""

import gc
import re
import weakref

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

from mage_sdk import LocalModel, MageError, MageWarning, Message, Request
from mage_sdk.engine.settings import LocalSettings
from tests.sdk.engine import own_backends
from tests.sdk.engine.own_backends import Eager, Rounded
from tests.support.architectures import PADDED
from tests.support.tiny import build_model

FILE = own_backends.__file__
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("auto", ("TreeBackend", "mage_tree")), ("rows", ("RowBackend", "sdpa")), (Eager, ("Eager", "eager"))],
)
async def test_a_model_is_loaded_with_its_backends_attention_and_no_warning(tiny, backend, expected):
    async with LocalModel(tiny, backend=backend) as model:
        found = model._engine.backend
        assert (type(found).__name__, found.model.config._attn_implementation) == expected


@pytest.mark.parametrize("backend", [f"{FILE}:Rounded(bits=2)", Rounded(bits=2)], ids=["spec", "object"])
async def test_an_own_backend_has_its_options_and_may_serve_two_models(tiny, backend):
    async with LocalModel(tiny, backend=backend) as first, LocalModel(tiny, backend=backend) as second:
        assert first._engine.backend.model is not second._engine.backend.model
        assert len(first._engine.backend.model.lm_head.weight.unique()) <= 5
    assert first._settings.model_dump(mode="json")["backend"] == f"{FILE}:Rounded(bits=2)"


async def test_the_default_is_left_out_of_stored_settings():
    assert "backend" not in LocalSettings().model_dump() | LocalSettings(backend="auto").model_dump()


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("tree", "it has layers of the type conv"),
        (Eager, "its scores would not fit in memory"),
        ("row", "unknown backend 'row'; did you mean 'rows'?"),
        (f"{FILE}:Rounded(bit=2)", "did you mean 'bits'?"),
        (LocalSettings, "is not a backend"),
        (3, "backend: should be a spec"),
    ],
)
async def test_a_backend_that_cannot_serve_is_refused_with_the_cause(tmp_path, backend, cause):
    folder = build_model(tmp_path, "lfm2", **PADDED["lfm2"], max_position_embeddings=8192)
    with pytest.raises(MageError, match=re.escape(cause)):
        await LocalModel(folder, backend=backend).__aenter__()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_model_that_does_what_its_config_does_not_show_is_found_out(tmp_path, monkeypatch, dtype):
    """This Llama leaks each token into the next, outside attention, as a short convolution would."""
    forward = LlamaMLP.forward

    def leaky(self, hidden):
        return forward(self, hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    monkeypatch.setattr(LlamaMLP, "forward", leaky)
    with pytest.warns(MageWarning, match="slower path.*does not give its own logits"):
        async with LocalModel(build_model(tmp_path), dtype=dtype) as model:
            assert type(model._engine.backend).__name__ == "RowBackend"


async def test_a_closed_model_leaves_nothing_that_holds_its_weights_or_its_tokenizer(tiny):
    gc.disable()  # an application may seldom run the collector, and a cycle would keep gigabytes
    try:
        async with LocalModel(tiny) as model:
            await model.complete(Request([Message(role="user", content="pass")], max_tokens=2))
            weights = [weakref.ref(w.untyped_storage()) for w in model._engine.backend.model.parameters()]
            weights.append(weakref.ref(model._engine.backend.tokenizer))
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


async def test_rounding_does_not_hide_a_slight_difference_in_bfloat16(tmp_path, monkeypatch):
    forward = LlamaForCausalLM.forward

    def scaled(self, **inputs):
        output = forward(self, **inputs)
        output.logits = output.logits * 0.99
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", scaled)
    with pytest.raises(MageError, match=r"backend tree cannot serve .* does not give its own logits"):
        await LocalModel(build_model(tmp_path), dtype="bfloat16", backend="tree").__aenter__()
