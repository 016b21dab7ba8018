"""A training run's config: a recipe, and what to play."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, override

from pydantic import Field, field_validator, model_validator

import arena
from arena._internal import (
    MAX_MATCHES,
    GameConfig,
    OpponentConfig,
    Origin,
    PlayerConfig,
    PlaySettings,
    Turns,
    at,
    count_matches,
)
from mage_sdk import MageError, load_game
from mage_sdk._internal import (
    ServedSettings,
    Settings,
    Spec,
    check_base_url,
    derive_seed,
    spec_of,
    strategy_of,
    wording_of,
)
from trainer.config.method_defaults import Tables, defaults_of
from trainer.config.panels import (
    Panel,
    for_any_opponent,
    panel_of_game,
    panels_as_in_training,
    panels_of_games,
    resolve_game,
    resolve_games,
)
from trainer.config.playbook import RUN_DEFAULTS, PlaybookConfig, resolved_editor
from trainer.config.recipe import ONE_EPISODE_METHODS, PLAYBOOK, Command, Recipe, names_playbook

LEARNER = "learner"
EDITOR = "learner-editor"
GRAPH_MEMORY = "graph-memory"
WITHOUT_CREDIT = ("sac-glam", "stepagent")
"""The methods that take no baseline from a group."""
MAX_UPDATES = 999_999
Count = Annotated[int, Field(ge=1, le=MAX_MATCHES)]


def in_validation(opponent: str) -> str:
    return f"{opponent} in validation"


class RisingTurns(Settings):
    """ScalingInter-RL's cap on turns: each of `caps` holds for so many updates, and the last for good."""

    caps: list[Turns] = Field(min_length=1)
    every: int = Field(ge=1)

    def at(self, done: int) -> int:
        return self.caps[min(done // self.every, len(self.caps) - 1)]


class Snapshots(Settings):
    """Frozen copies of the learner, as opponents."""

    every: int = Field(default=10, ge=1)
    keep: int = Field(default=4, ge=1, le=100)
    weight: float = Field(default=1.0, gt=0, le=1e9)
    """Of all of them together."""

    def after(self, done: int) -> range:
        """Return the updates whose checkpoints play next."""
        return range(self.every, done + 1, self.every)[-self.keep :]


class Validation(Settings):
    every: int = Field(default=10, ge=1)
    matches: Count = 100
    """Deals, for each seat."""
    game: str | None = None
    games: list[GameConfig] = Field(default_factory=list, exclude_if=lambda games: not games)
    opponents: dict[str, OpponentConfig] = Field(default_factory=dict)
    control: bool = Field(default=True, exclude_if=lambda control: control)
    """The learner plays again without memory, wherever it has one to use."""

    def resolved(self, training: Config, origin: Origin) -> Self:
        """Return a copy with its games and opponents. By default they are those of `training`."""
        if self.game and self.games:
            raise MageError("give either game or [[validation.games]]")
        if training.game and not self.games:
            spec = resolve_game(self.game or training.game, origin.of("game"))
            panel = panel_of_game(spec, self.opponents or training.opponents, origin)
            return self.model_copy(update={"game": spec, "opponents": panel})
        games = resolve_games(self.games, origin.of("games")) or for_any_opponent(training.games)
        if self.game:
            spec = resolve_game(self.game, origin.of("game"))
            games = [entry for entry in games if entry.game == spec] or [GameConfig(game=spec)]
        if self.opponents:
            games, panel = panels_of_games(games, self.opponents, origin)
        else:
            games, panel = panels_as_in_training(games, training.games, training.opponents, origin)
        return self.model_copy(update={"game": None, "games": games, "opponents": panel})


class Population(Settings):
    size: int = Field(default=4, ge=2, le=100)
    every: int = Field(default=10, ge=1)
    """Updates of each learner in a generation."""
    matches: Count = 50
    replace: int = Field(default=1, ge=0)
    """How many of the weakest give way to children."""
    crossover: bool = True
    weight_noise: float = Field(default=0.02, ge=0, le=10)
    """Relative to each matrix's own size."""
    setting_factor: float = Field(default=1.25, ge=1, le=10)
    """A child's learning rate and entropy weight are each multiplied or divided by this."""


class Serving(ServedSettings):
    """The vLLM or SGLang on which the learner plays."""

    base_url: str
    server: Literal["vllm", "sglang"]
    model: str | None = Field(default=None, min_length=1)
    """The server's name for the base model, if that is not `agent.model`."""

    @field_validator("extra_body")
    @classmethod
    def _refuse_extra_body(cls, body: dict[str, Any] | None) -> None:
        if body is not None:
            raise ValueError("it could change the sampling unknown to the learner; set that in [agent]")


class Config(Recipe, PlaySettings):
    """A training run: what to play, and how to learn from it.

    The keywords are the keys of the TOML file, which `docs/trainer.md` lists. A table is a dictionary. Where
    TOML takes the spec of a method, a credit, a loss term or a strategy, Python also takes the object.

    Raises:
        MageError: A key is unknown, or has a wrong value.
    """

    command: ClassVar[Command] = "run"
    game: str | None = None
    games: list[GameConfig] = Field(default_factory=list, exclude_if=lambda games: not games)
    updates: int = Field(default=150, ge=1, le=MAX_UPDATES)
    groups: Count = 16
    group_size: Count = 8
    max_failed_share: float = Field(default=0.5, ge=0, lt=1)
    """Of a game's groups in one update. If matches break off in more of them, the run stops."""
    keep_logs: int = Field(default=20, ge=0)
    draw: Literal["fixed", "priority"] = "fixed"
    rising_turns: RisingTurns | None = None
    snapshots: Snapshots | None = None
    validation: Validation | None = None
    population: Population | None = None
    serving: Serving | None = None
    playbook: PlaybookConfig | None = Field(default=None, exclude_if=lambda table: table is None)
    writer: PlayerConfig | None = Field(default=None, exclude_if=lambda table: table is None)
    """The model that writes a graph's strategies, if that is not the agent's own."""
    budget_tokens: int | None = Field(default=None, ge=1, le=10**15, exclude_if=lambda limit: limit is None)
    """For all calls to served models, over all updates and resumes."""
    budget_money: float | None = Field(default=None, gt=0, exclude_if=lambda limit: limit is None)

    @model_validator(mode="before")
    @classmethod
    def _apply_playbook_defaults(cls, settings: Any) -> Any:
        is_playbook = isinstance(settings, dict) and names_playbook(settings.get("method"))
        return RUN_DEFAULTS | settings if is_playbook else settings

    @override
    def resolved(self, origin: Origin | None = None) -> Self:
        """Return a checked copy, as `Recipe.resolved` does. With no opponents, it has the game's pool."""
        origin = origin or Origin()
        with at(origin.name):
            config = self._with_method_defaults()
        config = Recipe.resolved(config, origin)
        with at(origin.name):
            config = config._with_playbook(origin)._with_writer(origin)
            if config.playbook and not (self.game or self.games):  # a recording is all that it learns from
                config.budget_config()._check_budget()
                return config
            game, games, opponents = self._games_and_opponents(origin)
            update: dict[str, Any] = {"game": game, "games": games, "opponents": opponents}
            if self.credit.group_by == "mixed":
                update["opponent_per"] = "match"
            if validation := self.validation:
                with at("validation"):
                    training = config.model_copy(update=update)
                    update["validation"] = validation.resolved(training, origin.of("validation"))
            if serving := self.serving:
                with at("serving"):
                    config._check_serving(serving)
                    update["serving"] = serving.model_copy(
                        update={"base_url": check_base_url(serving.base_url)}
                    )
                # Written down, so that the trained agent does not go on to choose on a local model.
                update["agent"] = config.agent.model_copy(
                    update={"decide": config.agent.decide or "generate"}
                )
            config = config.model_copy(update=update)
            config._check_parts()
            config._check_games()
            config.budget_config()._check_budget()
            with at("agent"):
                strategy_of(config.agent), wording_of(config.agent)
        count_matches(config.training_round(1, config.agent, opponents).resolved(origin))
        if validation:
            count_matches(config.validation_round(config.agent).resolved(origin))
        return config

    @override
    def _explores(self) -> bool:
        return not (self.playbook and self.playbook.recording)

    @override
    def _may_be_served(self) -> bool:
        return names_playbook(self.method) or self._learns_graph()

    def _learns_graph(self) -> bool:
        return self._method_name() == GRAPH_MEMORY

    def _method_name(self) -> str:
        """Return the name in the method's spec, or nothing if it is in a file of the user's."""
        with at("method"):
            spec = Spec.parse(spec_of(self.method))
        return "" if spec.file else spec.name

    def get_method_defaults(self) -> Tables:
        """Return the values that the method's name sets, by table."""
        return defaults_of(self._method_name(), min(episodes_by_game(self).values()))

    def _with_method_defaults(self) -> Self:
        """Return a copy in which the method's own defaults fill the keys that were not given."""
        tables = self.get_method_defaults()
        has_no_say = {
            "agent": self.agent.agent or self.agent.kind != "local",  # a trained agent keeps its settings
            "credit": self.credit.rule,
            "optimizer": self.optimizer.tune == "full" or self.serving or self.population,
        }
        update = {}
        for name in (name for name in tables if not has_no_say.get(name)):
            table: Settings = getattr(self, name)
            defaults = type(table)(**tables[name])
            keys = tables[name].keys() - table.model_fields_set
            update[name] = table.model_copy(update={key: getattr(defaults, key) for key in keys})
        return self.model_copy(update=update)

    def _with_writer(self, origin: Origin) -> Self:
        """Return a copy with `[writer]` resolved. What cannot go with a graph is refused."""
        if self.population and self._learns_graph():
            raise MageError("population: it breeds weights, and cannot breed graphs; leave it out")
        if not self.writer:
            return self
        if not self._learns_graph():
            raise MageError(f"[writer] is for method = {GRAPH_MEMORY!r}")
        with at("writer"):
            return self.model_copy(update={"writer": resolved_editor(self.writer, origin.of("writer"))})

    def _with_playbook(self, origin: Origin) -> Self:
        """Return a copy with `[playbook]` resolved. Keys that it would leave unused are refused."""
        if (self.method == PLAYBOOK) != bool(self.playbook):
            raise MageError(f"[playbook] and method = {PLAYBOOK!r} go together")
        if not self.playbook:
            return self
        unused = ["credit", "loss", "optimizer", "snapshots", "population", "serving", "self_play"]
        if not (has_game := bool(self.game or self.games)):
            if not self.playbook.recording:
                raise MageError("give a game, [[games]] or playbook.recording")
            unused += ["opponents", "validation"]
        for key in unused:
            if getattr(self, key) != Config.model_fields[key].get_default(call_default_factory=True):
                without = "" if has_game else " without a game"
                raise MageError(f"{key} does not apply to method = {PLAYBOOK!r}{without}; leave it out")
        if self.group_size == 1:
            raise MageError("group_size: a group of one has no better and worse match; raise it")
        with at("playbook"):
            playbook = self.playbook.resolved(self.agent, has_game, origin.of("playbook"))
        return self.model_copy(update={"playbook": playbook})

    def named_editor(self) -> PlayerConfig | None:
        """Return the model that writes the lessons or the strategies, unless it is the agent's own."""
        return self.playbook.editor if self.playbook else self.writer

    def other_players(self) -> dict[str, PlayerConfig]:
        """Return all who take part beside the learner. Validation may give a name to another player."""
        panel = self.validation.opponents if self.validation else {}
        editor = {EDITOR: named} if (named := self.named_editor()) else {}
        return {**self.opponents, **{in_validation(name): o for name, o in panel.items()}, **editor}

    def budget_config(self) -> arena.Config:
        """Return the run's budget as that of a tournament of all who may spend it."""
        limits = arena.Config(players={}, budget_tokens=self.budget_tokens, budget_money=self.budget_money)
        return limits.model_copy(update={"players": {LEARNER: self.agent} | self.other_players()})

    def _games_and_opponents(self, origin: Origin) -> tuple[str | None, list[GameConfig], Panel]:
        if (self.game is None) == (not self.games):
            raise MageError("give either game or [[games]]")
        game = None if self.game is None else resolve_game(self.game, origin.of("game"))
        games = resolve_games(self.games, origin.of("games"))
        if self.self_play == 1 and not self.opponents:
            return game, games, {}
        if game:
            return game, [], panel_of_game(game, self.opponents, origin)
        return None, *panels_of_games(games, self.opponents, origin)

    def _check_games(self) -> None:
        for entry in self.games:
            if self.rising_turns and entry.max_turns:
                raise MageError("games: give either max_turns or rising_turns")
            if self.method in ONE_EPISODE_METHODS and entry.episodes not in (None, 1):
                raise MageError(f"games: {self.method} trains on single episodes; leave episodes out")
        if self.population and len(self.games) > 1:
            raise MageError("population: its round robin is in one game, so it cannot have several [[games]]")

    def _check_parts(self) -> None:
        if self.group_size == 1 and self._learns_graph():
            raise MageError("group_size: a graph learns from two plays of one deal, or more; raise it")
        needs_baseline = self._method_name() not in WITHOUT_CREDIT
        if self.group_size == 1 and needs_baseline and self.credit.group_by != "opponent":
            raise MageError(
                "group_size: a group of one has no baseline; raise it, or set credit.group_by=opponent"
            )
        if self.rising_turns and self.max_turns:
            raise MageError("give either max_turns or rising_turns")
        if self.self_play == 1 and (self.snapshots or self.draw == "priority"):
            key = "[snapshots]" if self.snapshots else "draw = 'priority'"
            raise MageError(f"self_play: at 1 it leaves no deal to {key}; lower it, or leave that out")
        if self.snapshots and not self.opponents:
            game = self.game or self.games[0].game
            raise MageError(f"snapshots: {game} has one seat, so it has no opponents")
        for name in [*self.opponents, *(self.validation.opponents if self.validation else ())]:
            if name.startswith((f"{LEARNER}@", f"{LEARNER}-")):
                raise MageError(f"opponents: names like {name!r} are kept for the learner's copies")
        if population := self.population:
            if self.optimizer.tune != "lora":
                raise MageError("population: its learners share one base model, so they need tune = 'lora'")
            if population.replace >= population.size:
                raise MageError("population.replace: at least one learner must survive")
            if self.seat:
                raise MageError("population: its learners meet one another, so they cannot all hold one seat")

    def _check_serving(self, serving: Serving) -> None:
        agent = self.agent
        if self.optimizer.tune != "lora":
            raise MageError("a server is given each update as an adapter, so it needs tune = 'lora'")
        agent._refuse_leading()
        if agent.decide == "choose" or agent.reflection.choices:
            raise MageError(
                "replies that a server's grammar holds to choices cannot be trained on; "
                "use agent.decide = 'generate', and no reflection.choices"
            )
        if serving.server == "sglang" and (agent.top_k or agent.top_p < 1):
            raise MageError("SGLang reports log-probabilities from before top_k and top_p; leave those out")

    def training_round(
        self,
        update: int,
        learner: PlayerConfig,
        opponents: Mapping[str, OpponentConfig],
        earlier_updates: int = 0,
        changes: Mapping[str, Any] | None = None,
    ) -> arena.Config:
        """Return the tournament in which `learner` meets `opponents` for one update, with any `changes`.

        Its deals go on from those of `earlier_updates`. Its seed is hashed, so other tournaments have others.
        """
        changes = dict(changes or {})
        snapshots = {name: 1.0 for name in opponents if name not in self.opponents}
        games = [
            entry.model_copy(update={"opponents": entry.opponents and entry.opponents | snapshots})
            for entry in self.games
        ]
        keys = {
            "games": games,
            "seed": derive_seed("training", self.seed, earlier_updates + update),
            "max_turns": self.rising_turns.at(update - 1) if self.rising_turns else self.max_turns,
            "matches": changes["matches"] if "matches" in changes else self.groups,
            "repeats": changes["repeats"] if "repeats" in changes else self.group_size,
            "seats": "all" if changes.get("seat", self.seat) else "alternate",
            "seat": self.seat,
            "self_play": self.self_play,
            "stop_on_success": self.stop_on_success,
            "opponent_per": self.opponent_per,
            "players": {LEARNER: learner},
            "opponents": dict(opponents),
        }
        # What a method names takes the place of all that the run has for it.
        if "opponents" in changes:
            keys |= {"self_play": 0.0, "games": for_any_opponent(games)}
        if changes.keys() & {"game", "games"}:
            keys |= {"game": None, "games": []}
        return self._tournament(**keys | changes)

    def validation_round(self, learner: PlayerConfig) -> arena.Config:
        """Return the tournament that validates `learner`. Its deals never change, so checkpoints compare."""
        assert self.validation
        episodes = max((e.episodes or self.episodes for e in self.validation.games), default=self.episodes)
        specs = [entry.game for entry in self.validation.games] or [str(self.validation.game)]
        return self._tournament(
            game=self.validation.game,
            games=self.validation.games,
            seat=self.seat if any(load_game(spec).seats > 1 for spec in specs) else None,
            control=self.validation.control and learner.memory != "none" and episodes > 1,
            seed=derive_seed("validation", self.seed),
            stop_on_success=self.stop_on_success,
            matches=self.validation.matches,
            players={LEARNER: learner},
            opponents=self.validation.opponents,
        )

    def selection_round(self, update: int, learners: Mapping[str, PlayerConfig]) -> arena.Config:
        """Return the round robin of a population's `learners` and their opponents, after this `update`."""
        assert self.population
        keys = PlayerConfig.model_fields.keys()
        opponents = {
            name: PlayerConfig(**{key: getattr(opponent, key) for key in opponent.model_fields_set & keys})
            for name, opponent in self.opponents.items()
        }
        return self._tournament(
            seed=derive_seed("selection", self.seed, update),
            games=for_any_opponent(self.games),
            matches=self.population.matches,
            players={**learners, **opponents},
        )

    def _tournament(self, **keys: Any) -> arena.Config:
        last_cap = self.rising_turns.caps[-1] if self.rising_turns else self.max_turns
        shared = {
            key: getattr(self, key) for key in ("game", "episodes", "deals", "concurrency", "time_limit")
        }
        shared |= {"max_turns": last_cap, "ray_workers": self.ray_workers}
        shared["accept_code_changes"] = self.accept_code_changes
        return arena.Config(**shared | keys)


def episodes_by_game(config: Config) -> dict[str, int]:
    """Return the spec of each game that a run trains on, with the episodes in a match of it."""
    games = {entry.game: entry.episodes or config.episodes for entry in config.games}
    return games or {str(config.game): config.episodes}
