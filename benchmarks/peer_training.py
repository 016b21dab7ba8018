"""Training on plain peft, and on TRL, with the same LoRA as ours: rank 8 on every projection."""

import os
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import anyio
import torch
from peft import LoraConfig, get_peft_model

from benchmarks import workloads
from benchmarks.ours import played_batch
from benchmarks.peer_transformers import last_logits, load_plain, padded_chooser
from benchmarks.timing import Timing
from benchmarks.workloads import DEVICE, DTYPE, GROUP_SIZE, MODEL, ON_CPU
from mage_sdk import LocalModel, Transcript


def lora() -> LoraConfig:
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


async def padded_update(matches: int, every: int = 1, batch: int = 8 if ON_CPU else 256) -> Timing:
    """One row for each call, sorted by length, with logits at the last position only.

    It trains on every so-manyth row, and is credited with that share of the matches.
    """
    async with LocalModel(MODEL, dtype=DTYPE) as local:
        played = await played_batch(local, matches)
    samples = sorted(
        (sample for group in played.groups for sample in group), key=lambda sample: len(sample.row)
    )
    samples = samples[every // 2 :: every]
    model = get_peft_model(load_plain(), lora())
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True)

    started = perf_counter()
    for start in range(0, len(samples), batch):
        rows = samples[start : start + batch]
        decisions = [sample.decisions[0] for sample in rows]
        allowed, drawn, logged, advantage = (
            torch.tensor([getattr(decision, key) for decision in decisions], device=DEVICE)
            for key in ("allowed", "token", "logprob", "advantage")
        )
        logits = last_logits(model, [sample.row for sample in rows]).gather(1, allowed).float()
        ratio = (logits.log_softmax(1)[allowed == drawn[:, None]] - logged).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        (-gain.sum() / len(samples)).backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    weights[0].cpu()  # waits for a GPU
    return Timing(matches // every, perf_counter() - started, {"rows": len(samples)})


def trl(matches: int, batch: int = 8) -> Timing:
    """One step of GRPOTrainer. A whole meta-episode is one row, with all but the moves masked."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def rollout(prompts: list[str], trainer: Any) -> dict[str, list[Any]]:
        assert len(prompts) == matches
        plans = workloads.kuhn_groups(chooser, matches)
        transcripts, _ = anyio.run(workloads.play, plans)
        rows = [_as_one_row(transcript) for transcript in sorted(transcripts, key=lambda each: each.seed)]
        return {key: [row[key] for row in rows] for key in rows[0]}

    def reward(chips: list[float], **_: Any) -> list[float]:
        return chips

    with TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            use_cpu=ON_CPU,
            bf16=False,
            activation_checkpointing=False,
            max_steps=1,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=matches // batch,
            learning_rate=3e-4,
            beta=0.0,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        deals = Dataset.from_dict({"prompt": [str(deal) for deal in range(matches // GROUP_SIZE)]})
        trainer = GRPOTrainer(load_plain(), reward, settings, deals, peft_config=lora(), rollout_func=rollout)
        chooser = padded_chooser(trainer.model, batch=16)
        started = perf_counter()
        trainer.train()
        return Timing(matches, perf_counter() - started)


def _as_one_row(transcript: Transcript) -> dict[str, Any]:
    prompts = [prompt or [] for prompt in transcript.prompt_ids()]
    start, whole = len(prompts[0]), prompts[-1] + (transcript.calls[-1].token_ids or [])
    moves = {
        len(prompt): (call.logprobs or [0.0])[0]
        for prompt, call in zip(prompts, transcript.calls, strict=True)
    }
    return {
        "prompt_ids": whole[:start],
        "completion_ids": whole[start:],
        "logprobs": [moves.get(place, 0.0) for place in range(start, len(whole))],
        "env_mask": [int(place in moves) for place in range(start, len(whole))],
        "chips": transcript.rewards[-1][transcript.players.index("agent")],
    }
