"""The backend for recurrent and hybrid models: padded batches, with transformers' own layers and cache."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, override

import torch
from torch import Tensor

from mage_sdk.engine.backends import trial
from mage_sdk.engine.backends.base import Backend, Runner
from mage_sdk.engine.backends.head import OutputHead
from mage_sdk.engine.backends.length_threshold import explain_length_threshold
from mage_sdk.engine.backends.padded_runner import PaddedBatch, PaddedRunner
from mage_sdk.engine.chat import Chat
from mage_sdk.engine.hardware import cache_bytes, indices
from mage_sdk.engine.scheduling.packing import right_padded


class PaddedBackend(Backend):
    """Evaluates many sequences side by side. A state is the last hidden vector."""

    @override
    def why_not(self, config: Any, context: int) -> str | None:
        return explain_length_threshold(config, context)

    @override
    def attach(self, model: Any, tokenizer: Any, chat: Chat, revision: str) -> None:
        super().attach(model, tokenizer, chat, revision)
        self.head = OutputHead(model)

    @override
    def try_out(self) -> str | None:
        return trial.cause_of_failure(self._compare_with_plain)

    @override
    def make_runner(self, cache_mb: float | None) -> Runner:
        # As if each layer kept a whole key and value for each token, which leaves room for recurrent states.
        token_bytes = 2 * max(1, len(self.layers)) * self.head.weight[0].nbytes
        return PaddedRunner(self, cache_bytes(self.device, cache_mb) // token_bytes)

    @override
    def pieces(self, rows: Sequence[list[int]], token_budget: int) -> list[list[int]]:
        starts: dict[int, list[int]] = {}
        for index, whole in enumerate(_longest_extensions(rows)):
            starts.setdefault(whole, []).append(index)
        pieces: list[list[int]] = []
        room = 0
        for whole in sorted(starts, key=lambda whole: -len(rows[whole])):
            if room < 1:
                pieces.append([])
                room = token_budget // len(rows[whole])
            pieces[-1] += starts[whole]
            room -= 1
        return pieces

    @override
    def states(self, rows: Sequence[list[int]], positions: Sequence[Sequence[int]]) -> Tensor:
        longest = _longest_extensions(rows)
        places = {whole: place for place, whole in enumerate(dict.fromkeys(longest))}
        width = max(map(len, rows))
        ids = right_padded([rows[whole] for whole in places])
        output = self.model.base_model(input_ids=torch.tensor(ids, device=self.device), use_cache=False)
        wanted = [
            places[whole] * width + at for whole, own in zip(longest, positions, strict=True) for at in own
        ]
        hidden: Tensor = output.last_hidden_state.flatten(0, 1)
        return hidden.index_select(0, indices(wanted, self.device))

    @override
    def logits(self, states: Tensor, tokens: Tensor | None) -> Tensor:
        return self.head.logits(states, tokens)

    def _compare_with_plain(self) -> str | None:
        rows = trial.sample_rows(self.vocabulary)
        kept = [4, 2, 0, 1, 2]
        with trial.in_float32(self.model):
            plain = trial.plain_logits(self.model, rows)
            batch = PaddedBatch(self.model, [row[:-1] for row in rows])
            batch.keep(kept)
            batch.extend([rows[place][-1] for place in kept])
            scored = self.states(rows, [range(len(row)) for row in rows])
            found = self.logits(torch.cat((scored, batch.states)), None)
        expected = torch.cat([*plain, *(plain[place][-1:] for place in kept)])
        is_wrong = trial.logits_differ(found, expected, self.model)
        return "a padded batch does not give its own logits" if is_wrong else None


def _longest_extensions(rows: Sequence[list[int]]) -> list[int]:
    """Return for each row the index of one that starts with it and is the start of no longer one.

    The calls of one conversation are thus computed together, in its last.
    """
    longest = list(range(len(rows)))
    for later, index in pairwise(sorted(longest, key=rows.__getitem__, reverse=True)):
        if rows[later][: len(rows[index])] == rows[index]:
            longest[index] = longest[later]
    return longest
