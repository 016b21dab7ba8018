"""The engine against a plain forward pass of transformers and peft."""

import gc
from contextlib import nullcontext
from pathlib import Path
from random import Random

import anyio
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_sdk import LocalModel, MageWarning, Message, Request
from mage_sdk.engine.backends.attention import TreeAttention
from mage_sdk.engine.kernels.layer import LayersKernel
from mage_sdk.engine.loading import BACKENDS, load_backend
from mage_sdk.engine.lora.adapter import read_adapter
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.settings import LocalSettings
from mage_sdk.records import Sampling
from tests.support.architectures import ARCHITECTURES, LONGROPE, PADDED, TREE
from tests.support.tiny import TOP_LAYER, build_adapter, build_model, plain_logprobs, plain_model

TEXT = st.lists(st.sampled_from(["pass", " bet", " K", "é", " the pot"]), max_size=8).map("".join)
REQUEST = st.builds(
    Request,
    messages=TEXT.map(lambda text: [Message(role="user", content=text)]),
    max_tokens=st.integers(1, 8),
    temperature=st.sampled_from([0.5, 1.0]),
    choices=st.none() | st.lists(TEXT, min_size=1, max_size=4),
    think=st.sampled_from([0, 0, 2]),
    seed=st.integers(0, 3),
)
CALLS = st.lists(
    st.tuples(REQUEST, st.integers(0, 3), st.sampled_from(["wait", "wait", "cancel"])), max_size=12
)


@pytest.fixture(params=[*BACKENDS, "own"])
def backend(request):
    """Each built-in backend, and a user's own from a file."""
    own = f"{Path(__file__).with_name('own_backends.py')}:Eager"
    return own if request.param == "own" else request.param


def projections(base, within="."):
    """The linear layers that peft can adapt. It refuses those whose weights a Mamba reads directly."""
    layers = plain_model(base).named_modules()
    names = [
        name for name, layer in layers if type(layer).__name__ in ("Linear", "Conv1D") and within in name
    ]
    return [name for name in names if not name.endswith(("mixer.out_proj", "mixer.dt_proj"))]


def check_random_trees(base, folder, examples, expectation, backend="auto"):
    every, top = projections(base), projections(base, ".1.")
    adapters = [
        None,
        build_adapter(base, folder / "a", 1, target_modules=every),
        build_adapter(base, folder / "b", 2, 2, use_rslora=True, target_modules=every),
        build_adapter(base, folder / "top", 3, target_modules=top),
    ]
    plain = [plain_model(base, adapter, attn_implementation="eager") for adapter in adapters]
    # About 130 slots: a few requests fill them, so they wait for room and evict each other.
    model = LocalModel(base, dtype="float32", cache_mb=0.13, backend=backend)
    views = [model, *map(model.with_adapter, adapters[1:])]
    checked = 0

    async def ask(replies, request, view, fate):
        with anyio.move_on_after(0.003 if fate == "cancel" else None):
            replies.append((await views[view].complete(request), view, request))

    async def ask_all(calls):
        replies = []
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(ask, replies, *call)
        return replies

    @settings(max_examples=examples)
    @given(CALLS)
    def check(calls):
        nonlocal checked
        replies = anyio.run(ask_all, calls)
        assert len(replies) >= sum(fate == "wait" for *_, fate in calls)
        for reply, view, request in replies:
            expected = plain_logprobs(plain[view], reply.prompt_ids, reply, request.temperature)
            assert reply.logprobs == pytest.approx(expected, abs=1e-4)
            assert request.choices is None or reply.choice in request.choices
            checked += 1

    with expectation:
        anyio.run(model.__aenter__)
    # After any in-process command, an open model freezes the heap. Hypothesis's first run in a process then
    # warns, because `gc.get_referrers` does not see frozen objects.
    gc.unfreeze()
    try:
        check()
    finally:
        anyio.run(model.__aexit__)
    assert checked > examples


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.slow
def test_a_backend_is_exact_with_eviction_cancellation_and_mixed_adapters(
    tmp_path, monkeypatch, backend, architecture
):
    monkeypatch.setattr("mage_sdk.engine.backends.tree.tokens_per_pass", lambda _: 11)  # prompts span passes
    base = build_model(tmp_path / "base", architecture, **TREE[architecture])
    check_random_trees(base, tmp_path, 25 if backend == "tree" else 8, nullcontext(), backend)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_backend_scores_given_rows_exactly_with_their_gradient(tiny, tmp_path, backend, checkpointing):
    check_gradient(tiny, tmp_path, backend, checkpointing)


def check_gradient(base, folder, backend, checkpointing):
    rows = [[3, 4, 5, 6, 10, 11, 12, 13], [3, 4, 7], [8, 9], [3, 4, 5]]
    positions, names = [[1, 7], [0, 2], [1], [2]], projections(base)
    adapter_folder = build_adapter(base, folder, 1, target_modules=names)
    plain = plain_model(base, adapter_folder, trainable=True, attn_implementation="eager")
    loaded = load_backend(base, LocalSettings(dtype="float32", device="cpu", backend=backend))
    adapter, name = read_adapter(folder), names[1]
    down = adapter.loras[name].down.requires_grad_()
    pieces = loaded.pieces(rows, 6 if checkpointing else 16)
    assert sorted(index for piece in pieces for index in piece) == [0, 1, 2, 3]
    for piece in pieces:
        expected = torch.cat([plain(torch.tensor([rows[n]])).logits[0, positions[n]] for n in piece])
        expected.logsumexp(1).sum().backward()
        with loaded.using(adapter, checkpointing=checkpointing):
            states = loaded.states([rows[n] for n in piece], [positions[n] for n in piece])
            found = loaded.logits(states, None)
            found.logsumexp(1).sum().backward()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradient = plain.base_model.model.get_submodule(name).lora_A.default.weight.grad
    torch.testing.assert_close(down.grad, gradient, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_each_architecture_is_batched_and_exact(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("mage_sdk.engine.backends.tree.tokens_per_pass", lambda _: 11)
    base = build_model(tmp_path / "base", architecture, **ARCHITECTURES[architecture])
    for dtype in ("float32", "bfloat16"):
        chosen = load_backend(base, LocalSettings(dtype=dtype))
        assert type(chosen) is BACKENDS["padded" if architecture in PADDED else "tree"]
    check_random_trees(base, tmp_path, 12, nullcontext())
    check_gradient(base, tmp_path / "trained", "auto", checkpointing=True)


@pytest.mark.parametrize(
    ("architecture", "changes"), [("phi3", LONGROPE), ("doge", {"keep_window_size": 32})]
)
@pytest.mark.slow
def test_a_model_that_changes_past_a_length_is_exact_in_play_and_training(tmp_path, architecture, changes):
    base = build_model(tmp_path / "base", architecture, **changes)
    with pytest.warns(MageWarning, match="slower path.*context=32 would"):
        loaded = load_backend(base, LocalSettings(dtype="float32"))
    generation = generate(loaded, [list(range(3, 33))], 8)[0]
    tokens, names = generation.tokens, projections(base)
    adapter_directory = build_adapter(base, tmp_path / "adapter", 1, target_modules=names)
    plain, adapter = (
        plain_model(base, adapter_directory, trainable=True),
        read_adapter(Path(adapter_directory)),
    )

    def compute_prefix_logits():
        return torch.stack([plain(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(30, 38)])

    with plain.disable_adapter():
        expected = compute_prefix_logits().log_softmax(1)[range(8), generation.reply]
    assert generation.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    down, expected = adapter.loras[names[0]].down.requires_grad_(), compute_prefix_logits()
    expected.logsumexp(1).sum().backward()
    with loaded.using(adapter):
        found = loaded.logits(loaded.states([tokens], [range(29, 37)]), None)
        found.logsumexp(1).sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradient = plain.base_model.model.get_submodule(names[0]).lora_A.default.weight.grad
    torch.testing.assert_close(down.grad, gradient, atol=1e-4, rtol=1e-4)
    assert type(load_backend(base, LocalSettings(context=32))) is not BACKENDS["rows"]


@pytest.mark.parametrize(
    ("backend", "architecture"),
    [*(("auto", name) for name in ARCHITECTURES), ("padded", "llama"), ("rows", "llama")],
)
@pytest.mark.slow
def test_bfloat16_is_no_further_from_float32_than_in_transformers(tmp_path, backend, architecture):
    # With every expert in use, a mean error is not decided by a few tokens that a rounding sends elsewhere.
    changes = ARCHITECTURES[architecture]
    changes = changes | ({"num_experts_per_tok": 4} if "num_experts_per_tok" in changes else {})
    base, rng = build_model(tmp_path, architecture, **changes), Random(0)
    loaded = load_backend(base, LocalSettings(dtype="bfloat16", backend=backend))
    generations = generate(loaded, [rng.choices(range(3, 500), k=8 + n % 9) for n in range(48)], 24)
    rows = [generation.tokens for generation in generations]

    def of_replies(logits):
        return torch.cat([own.float().log_softmax(1)[-24:] for own in logits])

    narrow, wide = (
        plain_model(base, dtype=d, attn_implementation="eager") for d in (torch.bfloat16, torch.float32)
    )
    wide.load_state_dict(narrow.state_dict())  # both round the weights alike, which would blur the rest
    with torch.no_grad():
        theirs, exact = (
            of_replies(m(torch.tensor([row[:-1]])).logits[0] for row in rows) for m in (narrow, wide)
        )
    trained = of_replies(loaded.logits(loaded.states([row], [range(len(row) - 1)]), None) for row in rows)
    drawn = torch.tensor([token for generation in generations for token in generation.reply])[:, None]
    played = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])[:, None]
    bound = (theirs - exact).abs()
    # Two right ways to round give means that differ by a few percent on this many tokens.
    assert (trained - exact).abs().mean() <= 1.05 * bound.mean()
    assert (played - exact.gather(1, drawn)).abs().mean() <= 1.1 * bound.gather(1, drawn).mean()


@pytest.mark.parametrize(
    ("shared", "computed"), [(2, [8 * 5, 8, 8]), (90, [90, 8, 8, 8, 8, 4])], ids=["apart", "from one start"]
)
def test_a_hybrid_model_plays_in_one_batch_and_shares_a_long_start(tmp_path, shared, computed):
    base = build_model(tmp_path, "qwen3_5_text", **PADDED["qwen3_5_text"])
    loaded, plain, passes = load_backend(base, LocalSettings(dtype="float32")), plain_model(base), []
    loaded.layers[0].register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[:2].numel()))
    prompts = [[*range(3, 3 + shared), 100 + n, *[7] * (1 + n % 2)] for n in range(8)]
    for generation in generate(loaded, prompts, 3):
        logprobs = plain(torch.tensor([generation.tokens])).logits[0, -4:-1].log_softmax(1)
        assert generation.logprobs == pytest.approx(logprobs[range(3), generation.reply].tolist(), abs=1e-4)
    assert passes == computed


def generate(backend, prompts, tokens):
    shared = {"policy": "", "adapter": None, "sampling": Sampling(), "end_tokens": (), "free_tokens": tokens}
    generations = [Generation(p, seed=n, longest=len(p) + tokens, **shared) for n, p in enumerate(prompts)]
    runner = backend.make_runner(20)
    for generation in generations:
        runner.add(generation)
    while runner.busy:
        runner.step()
    return generations


def test_the_tree_is_exact_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr("mage_sdk.engine.kernels.library._compiled", lambda *_, **__: None)
    check_random_trees(build_model(tmp_path / "base"), tmp_path, 15, nullcontext())


@pytest.mark.parametrize("count", [3, 35, 64])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
@pytest.mark.slow
def test_each_form_of_the_matrix_product_is_exact(tmp_path, architecture, count):
    base = build_model(tmp_path / "base", architecture)
    adapter = build_adapter(base, tmp_path / "a", 1)
    plain, replies = [plain_model(base), plain_model(base, adapter)], []

    async def ask(views, seed):
        request = Request([Message(role="user", content=str(seed))], max_tokens=4, seed=seed)
        replies.append((seed % 2, await views[seed % 2].complete(request)))

    async def main():
        async with LocalModel(base, dtype="float32") as model, anyio.create_task_group() as tasks:
            views = [model, model.with_adapter(adapter)]
            for seed in range(count):
                tasks.start_soon(ask, views, seed)

    anyio.run(main)
    assert len(replies) == count
    for view, reply in replies:
        assert reply.logprobs == pytest.approx(plain_logprobs(plain[view], reply.prompt_ids, reply), abs=1e-4)


def test_layers_below_the_adapters_are_computed_once_for_all_policies(tmp_path, monkeypatch):
    base = build_model(tmp_path / "base")
    adapters = [build_adapter(base, tmp_path / str(n), n, target_modules=TOP_LAYER) for n in (1, 2)]
    request, tokens = Request([Message(role="user", content="pass bet")], max_tokens=1), []
    attend, decode = TreeAttention.attend_stored, LayersKernel.__call__

    def count(tree, queries, stored, scoring):
        tokens.append(queries.shape[1])
        return attend(tree, queries, stored, scoring)

    def count_each(layers, hidden, *others):
        tokens.extend([hidden.shape[1]] * len(layers._layers))
        return decode(layers, hidden, *others)

    async def main():
        async with LocalModel(base, device="cpu") as model:
            monkeypatch.setattr(TreeAttention, "attend_stored", count)
            monkeypatch.setattr(LayersKernel, "__call__", count_each)
            return [await model.with_adapter(adapter).complete(request) for adapter in adapters]

    prompt = anyio.run(main)[0].prompt_ids
    assert tokens == [len(prompt)] * 3  # the lower layer once, and the upper for each adapter
