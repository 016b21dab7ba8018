"""Tiny models of today's open families, each with a chat template that behaves as its family's does."""

import json
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from mage_sdk import Wording, load_game
from tests.support.tiny import SHAPE


def _chatml(opening, past="''"):
    """A past reply loses its thinking."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{{ " + past + " }}{{ m.content.split('</think>')[-1].lstrip('\\n') }}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ " + opening + " }}{% endif %}"
    )


_SMOL_OFF = r"('<think>\n\n</think>\n' if enable_thinking is false else '')"
QWEN3 = _chatml(r"'<think>\n\n</think>\n\n' if enable_thinking is false else ''")
QWEN3_5 = _chatml(r"'<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n'")
SMOLLM3 = (
    "<|im_start|>system\nReasoning Mode: {{ '/no_think' if enable_thinking is false else '/think' }}\n\n"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% set messages = messages[1:] %}"
    "{% else %}Be helpful.{% endif %}<|im_end|>\n" + _chatml(_SMOL_OFF, _SMOL_OFF)
)
GEMMA3 = (
    "{{ bos_token }}{% set rules = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ rules if loop.first else '' }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
MISTRAL3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
    "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}"
    "{% endfor %}"
)
HARMONY = (
    "<|start|>system<|message|>Reasoning: medium<|end|>{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>"
    "{% else %}<|start|>{{ 'user' if m.role == 'user' else 'developer' }}<|message|>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
LLAMA2 = (
    "{% set rules = '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' "
    "if messages[0].role == 'system' else '' %}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] {{ rules if loop.first else '' }}{{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

_IM = ["<|im_start|>", "<|im_end|>"]
_THINK = ["<think>", "</think>"]
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_TOWER = _VISION | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
}
# The first special token begins a text, and the second ends a reply.
FAMILIES = {
    "qwen3": {"template": QWEN3, "special": _IM, "added": _THINK},
    "qwen3_5": {
        "template": QWEN3_5,
        "special": _IM,
        "added": _THINK,
        "text": _LINEAR,
        "vision": _VISION | {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
    },
    "smollm3": {"template": SMOLLM3, "special": _IM, "added": _THINK},
    "gemma3": {
        "template": GEMMA3,
        "special": ["<bos>", "<end_of_turn>", "<start_of_turn>"],
        "pieces": "never",
        "text": _SLIDING,
        "vision": _TOWER | {"vision_use_head": False},
        "whole": {"mm_tokens_per_image": 4},
    },
    "mistral3": {
        "template": MISTRAL3,
        "special": [
            "<s>",
            "</s>",
            "[INST]",
            "[/INST]",
            "[SYSTEM_PROMPT]",
            "[/SYSTEM_PROMPT]",
            "[THINK]",
            "[/THINK]",
        ],
        "text": {"model_type": "ministral3"},
        "vision": _TOWER | {"model_type": "pixtral", "head_dim": 8},
    },
    "gpt_oss": {
        "template": HARMONY,
        "special": ["<|startoftext|>", "<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
        "text": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    },
    "llama": {"template": LLAMA2, "special": ["<s>", "</s>"], "pieces": "legacy"},
    "mistral": {"template": ZEPHYR, "special": ["<s>", "</s>"], "pieces": "first"},
}


def tokenizer_of(family):
    """`pieces` is how a SentencePiece tokenizer puts a space before a text. Without it, tokens are bytes."""
    about = FAMILIES[family]
    texts = [load_game("kuhn").rules(0), Wording.CHOOSE, "You hold K. They show Q, and pass or bet."]
    if pieces := about.get("pieces"):
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False))
        learned = json.loads(tokenizer.to_str())["model"]
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
        merges = [tuple(merge) for merge in learned["merges"]]
        tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, merges, byte_fallback=True))
        if pieces == "legacy":
            spaces = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
            tokenizer.normalizer = normalizers.Sequence(spaces)
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=pieces, split=False)
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(pieces != "never"))])
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=450, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(about["special"])
    tokenizer.add_tokens(about.get("added", []))
    bos, eos = about["special"][:2]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, chat_template=about["template"]
    )


def auto_class(family):
    has_tower = "vision" in FAMILIES[family]
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def build_family(folder, family):
    about, tokenizer = FAMILIES[family], tokenizer_of(family)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    keys = SHAPE | ends | {"vocab_size": len(tokenizer), "initializer_range": 0.2, "pad_token_id": None}
    keys |= deepcopy(about.get("text", {}))
    if "vision" in about:
        keys = {"text_config": keys, "vision_config": dict(about["vision"]), **about.get("whole", {})}
    torch.manual_seed(0)
    auto_class(family).from_config(transformers.AutoConfig.for_model(family, **keys)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
