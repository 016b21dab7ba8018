"""The pinned figures that a later fix corrected, each with its reason."""

from copy import deepcopy


def correct_run_figures(name, pinned):
    """Return the pinned figures of the run `name`, with the corrections applied."""
    corrected = deepcopy(pinned)
    if name == "served":
        # The release charged the served model's failed match to its bot opponent too.
        (bot,) = (player for player in corrected["board"]["players"] if player["name"] == "random")
        bot["errors"] = 0
    return corrected
