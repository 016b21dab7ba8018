"""Plays Kuhn poker through JSON lines. It needs nothing of mage-sdk, and could be in any language."""

import json
import sys

for line in sys.stdin:
    message = json.loads(line)
    if message["type"] == "start":
        print(json.dumps({"protocol": 1}), flush=True)
        holds_king = False
    elif message["type"] == "turn":
        holds_king = holds_king or "You hold K" in message["text"]
        print(json.dumps({"id": message["id"], "action": "bet" if holds_king else "pass"}), flush=True)
    elif message["type"] == "end":
        holds_king = False
