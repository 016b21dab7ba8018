"""Turns one match into the data that the page's replay shows."""

from collections.abc import Mapping, Sequence
from math import exp
from typing import Any

from arena.reports.advantages import TrainedCall
from arena.reports.pages.texts import without_folders
from arena.reports.prompt_tree import build_prompt_tree
from arena.reports.story import Line, scenes
from mage_sdk import Picture, Transcript
from mage_sdk._internal import Call

type Data = dict[str, Any]


def match_data(
    transcript: Transcript,
    players: Sequence[int],
    pictures: Sequence[Sequence[int]],
    trained: Mapping[int, TrainedCall],
) -> Data:
    """Return a match's data. `players` and `pictures` are numbers that stand for those in the page.

    A text is its index in `texts`. A prompt is the index of its last node in `messages`.
    """
    texts: dict[str, int] = {}
    nodes, prompt_ends = build_prompt_tree(transcript.calls)

    def place(text: str) -> int:
        return texts.setdefault(text, len(texts))

    def line_data(line: Line) -> Data:
        data: Data = {"seat": line.seat, "verb": line.verb, "text": place(line.text), "reward": line.reward}
        if line.call is None:
            return data
        data |= {
            "role": line.role,
            "prompt": prompt_ends[line.call],
            "fault": line.fault and without_folders(line.fault),
        }
        return data | _odds(transcript.calls[line.call], trained.get(line.call))

    told = [
        {
            "title": scene.title,
            "picture": pictures[scene.episode][scene.steps_played] if scene.episode < len(pictures) else None,
            "lines": list(map(line_data, scene.lines)),
        }
        for scene in scenes(transcript, include_prompts=False)
    ]
    return {
        "id": transcript.match,
        "deal": str(transcript.deal),
        "error": transcript.error and without_folders(transcript.error.message),
        "seats": [{"player": player} | _seat(transcript, seat) for seat, player in enumerate(players)],
        "training": _kinds_of_notes(transcript, trained),
        "scenes": told,
        "messages": [(node.parent, node.role, place(node.content)) for node in nodes],
        "texts": list(texts),
    }


def picture_data(picture: Picture) -> Data:
    rows = [[(tile.text, tile.tone) for tile in row] for row in picture.rows]
    return {"rows": rows, "style": picture.style, "labels": picture.labels, "caption": picture.caption}


def _seat(transcript: Transcript, seat: int) -> Data:
    totals = [sum(rewards[n] for rewards in transcript.rewards) for n in range(len(transcript.players))]
    own = totals.pop(seat)
    if totals:
        result = "won" if own > max(totals) else "lost" if own < max(totals) else "drew"
    else:
        result = "won" if any(episode.successes for episode in transcript.episodes) else "lost"
    calls = [call for call in transcript.calls if call.seat == seat]
    faults = {
        "invalid": any(call.fault and call.kind == "play" for call in calls),
        "truncated": any(call.truncated for call in calls),
        "forfeit": any(seat in episode.forfeits for episode in transcript.episodes),
        "error": transcript.error,
    }
    return {
        "total": own,
        "result": None if transcript.error else result,
        "faults": [fault for fault, found in faults.items() if found],
    }


def _odds(call: Call, trained: TrainedCall | None) -> Data:
    """Return a call's advantage and its actions' probabilities. The log alone has that of the one drawn."""
    known = trained.probabilities if trained else None
    if not known and call.decide in ("choose", "score") and call.action and call.distribution == "sampled":
        known = {call.action: exp(min(sum((call.logprobs or [])[call.restricted_from :]), 0))}
    actions = [(action, chance, action == call.action) for action, chance in (known or {}).items()]
    return {"advantage": trained.advantage if trained else None, "actions": actions or None}


def _kinds_of_notes(transcript: Transcript, trained: Mapping[int, TrainedCall]) -> list[str] | None:
    """Say what training has left for a match. It has "probabilities" if no choice lacks them."""
    if not trained:
        return None
    calls = enumerate(transcript.calls)
    choices = [trained[n] for n, call in calls if n in trained and len(call.choice_ids or ()) > 1]
    return ["advantages"] + ["probabilities"] * bool(choices and all(c.probabilities for c in choices))
