"""The markers with which each family of models delimits its thinking and its tool calls."""

from typing import NamedTuple

CALL_TAGS = OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_FUNCTION = "<function="
"""Starts a tool call in the XML format of Qwen3.5 and Qwen3-Coder."""
OPEN_RESPONSE, CLOSE_RESPONSE = "<|START_RESPONSE|>", "<|END_RESPONSE|>"
"""Command models enclose their answer in these."""


class Markers(NamedTuple):
    """What one family writes before and after its thinking."""

    opening: str
    closing: str
    before_closing: str = "\n"
    after_closing: str = "\n"

    @property
    def cut_short(self) -> str:
        """The text that ends thinking which has not ended by itself."""
        return self.before_closing + self.closing + self.after_closing


FAMILIES = (
    Markers("<think>", "</think>"),  # Qwen, DeepSeek, SmolLM3, GLM
    Markers("[THINK]", "[/THINK]", "", ""),  # Mistral
    Markers(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant", ""
    ),
    Markers("<|channel>thought", "<channel|>", "\n", ""),  # Gemma 4
    Markers("<seed:think>", "</seed:think>"),  # Seed-OSS
    Markers("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi
    Markers("<|START_THINKING|>", "<|END_THINKING|>", "", ""),  # Command
    Markers("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
    Markers("<mm:think>", "</mm:think>"),  # MiniMax
    # Hosted models write these as plain text.
    Markers("<thinking>", "</thinking>"),
    Markers("<thought>", "</thought>"),
    Markers("<reasoning>", "</reasoning>"),
    Markers("<scratchpad>", "</scratchpad>"),
)
