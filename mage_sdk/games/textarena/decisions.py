"""Reads the moves of the games that would play a default in place of one that they cannot read.

Each reader takes the environment and an action. It returns the action as that game wants it, or refuses it.
"""

import re
from typing import Any

from mage_sdk.support.errors import InvalidMove

_DECISION = re.compile(r"\b(\d{1,9})\s+(cooperate|defect)\b", re.IGNORECASE)
_BID = re.compile(r"\bbid\s+(?:on\s+)?(?:item\s+)?(\d+)\s*:\s*(\d+)(?!\w|[.,]\d)", re.IGNORECASE)


def read_choice(options: tuple[str, str], env: Any, action: str) -> str:
    """Read one of two options. The game looks for one of them in brackets, and otherwise plays the other."""
    if env.state.game_state["phase"] != "decision":
        return action
    text = action.lower()
    named = [option for option in options if f"[{option}]" in text or text.strip("[]*'\".! \n") == option]
    if len(named) != 1:
        raise InvalidMove(f"write either [{options[0]}] or [{options[1]}]")
    return f"[{named[0]}]"


def read_decisions(env: Any, action: str) -> str:
    """Read a decision for each opponent. By the rules, one that is left out is met with cooperation."""
    if env.state.game_state["phase"] != "decision":
        return action
    opponents = env.state.game_state["decisions"][env.state.current_player_id]
    named = {(int(seat), choice.lower()) for seat, choice in _DECISION.findall(action)}
    seats = {seat for seat, _ in named}
    is_unread = len(seats) < len(opponents) and "defect" in _DECISION.sub("", action).lower()
    if not named or len(seats) < len(named) or not seats <= opponents.keys() or is_unread:
        example = " ".join(f"[{seat} cooperate]" for seat in opponents)
        raise InvalidMove(f"write cooperate or defect once for each opponent, as in {example}")
    return " ".join(f"[{seat} {choice}]" for seat, choice in sorted(named))


def read_bids(env: Any, action: str) -> str:
    """Read the bids of an auction. The game drops any that it cannot read, and words alone bid nothing."""
    if env.state.game_state["phase"] != "bidding":
        return action
    bids, rest = _BID.findall(action), _BID.sub("", action)
    if re.search(r"\[[^\[\]]*\d" if bids else r"\d", rest):
        raise InvalidMove("write each bid as [Bid on Item 0: 150]")
    return " ".join(f"[Bid on Item {item}: {amount}]" for item, amount in bids) or action


def read_answer(env: Any, action: str) -> str:
    """Refuse an unclear answer to an offer. The game takes all but `[Accept]` for a refusal."""
    text = action.lower()
    if env.state.game_state["current_offer"] and "accept" in text and text.strip() != "accept":
        accepts, denies = "[accept]" in text, "[deny]" in text
        if accepts == denies and (accepts or "[offer" not in text):
            raise InvalidMove("write either [Accept] or [Deny]")
    return action
