"""Tiny models built on the spot, and plain transformers and peft to check the engine against."""

from functools import cache

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mage_sdk import Wording, load_game

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, OTHER_END = 0, 1, 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOP_LAYER = r".*\.1\..*(_proj|c_attn|c_fc)"
"""For peft's `target_modules`."""
SENTENCES = (
    "THINK_FIRST TALK REFLECT FOLD PICK_NOTE YOUR_TURN NO_ACTION REJECTED EMPTY CUT_OFF "
    "YOU_FORFEIT THEY_FORFEIT TURN_LOST OUT_OF_TURNS"
)
"""The tokenizer is fitted to these. Others would give another model, and other results for each seed."""
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [load_game(game).rules(0) for game in ("kuhn", "tictactoe")]
    texts += [getattr(Wording, name) for name in SENTENCES.split()]
    texts += ["pass", "bet", "system", "user", "assistant", "Score", "They show call fold. You hold K J Q"]
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def build_model(folder, model_type="llama", *, template=CHATML, seed=0, generation=None, **changes):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()), eos_token="<|im_end|>", chat_template=template
    )
    shape = SHAPE if model_type != "gpt2" else {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048}
    # Wide weights make attention sharp, so that a wrong mask or position shows.
    keys = (
        {"vocab_size": len(tokenizer), "initializer_range": 0.2, "pad_token_id": OTHER_END} | shape | changes
    )
    config = transformers.AutoConfig.for_model(model_type, bos_token_id=START, eos_token_id=END, **keys)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, value in (generation or {}).items():
        setattr(model.generation_config, key, value)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_model(folder, adapter=None, trainable=False, dtype=torch.float32, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, str(adapter), is_trainable=trainable)
    return model.eval()


def build_adapter(base, folder, seed, rank=4, **options):
    model = plain_model(base)
    torch.manual_seed(seed)
    config = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2"} | options
    lora = peft.LoraConfig(r=rank, lora_alpha=6, init_lora_weights=False, **config)
    peft.get_peft_model(model, lora).save_pretrained(folder)
    return str(folder)


def plain_distributions(model, prompt, reply, temperature=1.0):
    """For each token of a reply or a call, the log-probabilities that it was drawn from; None if forced."""
    ids = list(reply.token_ids)
    logits = model(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1] / temperature
    start = len(ids) if reply.restricted_from is None else reply.restricted_from
    for index, row in enumerate(logits):
        # Once a led reply's forced tokens are whole, it is free again.
        if index >= start and not any(
            list(s) == ids[start : start + len(s)] and index >= start + len(s) for s in reply.choice_ids
        ):
            drawn = ids[start:index]
            allowed = {s[len(drawn)] for s in reply.choice_ids if list(s[: len(drawn)]) == drawn}
            if len(allowed) == 1:
                yield None
                continue
            row = row + torch.full_like(row, -torch.inf).index_fill(0, torch.tensor(list(allowed)), 0)
        yield row.log_softmax(0)


@torch.no_grad()
def plain_logprobs(model, prompt, reply, temperature=1.0):
    distributions = plain_distributions(model, prompt, reply, temperature)
    return [
        0.0 if d is None else d[token].item() for d, token in zip(distributions, reply.token_ids, strict=True)
    ]
