"""Retells a match in the order that it happened, for the terminal and for the replay."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mage_sdk import Message, Transcript

Verb = Literal["sees", "replies", "reflects", "calls", "plays", "says", "earns"]


@dataclass(frozen=True)
class Line:
    """One thing that a seat sees, does or earns."""

    seat: int
    verb: Verb
    text: str
    prompt: list[Message] | None = None
    """The prompt that a reply or a reflection answers."""
    fault: str | None = None
    reward: float | None = None
    role: str | None = None
    """The name that a strategy gave to the call."""
    call: int | None = None
    """The call's place in the transcript."""


@dataclass
class Scene:
    """The lines of one step, of an episode's end, or of the reflections that follow it."""

    episode: int
    kind: Literal["step", "end", "reflection", "unfinished"]
    steps_played: int
    """The steps of this episode that have been played once the scene is over."""
    lines: list[Line] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"Episode {self.episode + 1}, {self.kind}" + f" {self.steps_played}" * (self.kind == "step")


def scenes(transcript: Transcript, *, include_prompts: bool = True) -> Iterator[Scene]:
    calls: dict[tuple[int, int | None], list[Line]] = {}
    prompts = transcript.prompts() if include_prompts else [None] * len(transcript.calls)
    for place, (call, prompt) in enumerate(zip(transcript.calls, prompts, strict=True)):
        verb: Verb = "reflects" if call.kind == "reflect" else "replies"
        fault = call.fault or ("it was cut off at the length limit" if call.truncated else None)
        calls.setdefault((call.episode, call.step), []).append(
            Line(call.seat, verb, call.reply, prompt, fault, role=call.role, call=place)
        )
        calls[call.episode, call.step] += (
            Line(call.seat, "calls", f"{tool.name} {tool.arguments}\n→ {tool.result}")
            for tool in call.tool_calls
        )

    if reflections := calls.pop((0, None), None):  # a recorded episode opens by reflecting on the last one
        yield Scene(0, "reflection", 0, reflections)
    for index, episode in enumerate(transcript.episodes):
        for number, step in enumerate(episode.steps):
            scene, replies = Scene(index, "step", number + 1), calls.pop((index, number), [])
            for move in step.moves:
                scene.lines.append(Line(move.seat, "sees", move.seen))
                scene.lines += (line for line in replies if line.seat == move.seat)
                scene.lines.append(
                    Line(move.seat, "plays", "nothing" if move.action is None else move.action)
                )
                scene.lines += [Line(move.seat, "says", move.message)] if move.message else []
            yield scene
        played = len(episode.steps)
        ends = enumerate(zip(episode.outcomes, episode.rewards, strict=True))
        earnings = [Line(seat, "earns", outcome, reward=reward + 0.0) for seat, (outcome, reward) in ends]
        yield Scene(index, "end", played, calls.pop((index, played), []) + earnings)
        if reflections := calls.pop((index + 1, None), None):
            yield Scene(index, "reflection", played, reflections)
    if calls:  # of the episode in which the match broke off
        yield Scene(
            len(transcript.episodes), "unfinished", 0, [line for lines in calls.values() for line in lines]
        )
