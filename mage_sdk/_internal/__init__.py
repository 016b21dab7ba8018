"""Names that `arena` and `trainer` use. They are not public, and may change in any release."""

# ruff: noqa: F401
from mage_sdk._internal.access import (
    config_keys,
    engine_of,
    on_engine,
    resolved_settings,
    share_limits,
    try_match,
)
from mage_sdk.agents.bots import bots_of, new_bot
from mage_sdk.agents.drafts import EndedEpisode
from mage_sdk.agents.exploring import Exploring
from mage_sdk.agents.external import ExternalSettings
from mage_sdk.agents.graph import MAX_NEAREST, MAX_WEIGHT, Edges, Graph, PathNode, Task, TaskNode, last_seen
from mage_sdk.agents.planning import PLAN_ROLE, Planning
from mage_sdk.agents.playbook import MAX_LESSON_LENGTH, MAX_LESSONS, as_lesson, lessons_of, policy_with
from mage_sdk.agents.protocol import Player
from mage_sdk.agents.registry import strategy_of, wording_of
from mage_sdk.agents.replies import match_action
from mage_sdk.agents.saved import (
    BEST_FILE,
    CHECKPOINTS,
    PLAYBOOK_FILE,
    TRAINING_FILE,
    WEIGHTS,
    SavedAgent,
    agent_folder,
    checkpoints_in,
    find_agent,
    run_of,
)
from mage_sdk.agents.settings import COMPONENTS, AgentSettings
from mage_sdk.engine.policy_ids import precision_of, same_weights, weights_of
from mage_sdk.engine.scheduling.choices import TokenIds, choices_of
from mage_sdk.engine.settings import AGENT_FILE, Dtype, LocalSettings, Precision
from mage_sdk.games.registry import COLLECTIONS, GAMES, MAX_REWARD, check_reward_size, is_built_in, spelt_game
from mage_sdk.match.dealer import Dealer, closed_after, task_arguments
from mage_sdk.match.many import MAX_CONCURRENCY
from mage_sdk.match.meta_episode import MAX_EPISODES
from mage_sdk.match.referee import (
    DEFAULT_MAX_TURNS,
    after_forfeit,
    checked_metrics,
    checked_observation,
    checked_rewards,
    successes,
)
from mage_sdk.models.served.clients import OPENAI_URL
from mage_sdk.models.served.dialects import Server, most_reply_tokens
from mage_sdk.models.served.endpoint import Meter, Usage
from mage_sdk.models.served.settings import Prices, ServedSettings, check_base_url
from mage_sdk.models.served.throttle import Throttle
from mage_sdk.models.served.tokens import ServedLora, TokenRequest, TokenServer
from mage_sdk.records import Call, CallKind, Deals, Episode, Sampling
from mage_sdk.support.calls import finished
from mage_sdk.support.checksums import CHECKSUMS_FILE, compare_checksums, write_checksums
from mage_sdk.support.components import (
    Component,
    build,
    omitted_at,
    refuse_stored_code,
    spec_of,
    warn_if_misnamed,
)
from mage_sdk.support.errors import (
    NOT_A_NUMBER,
    OutOfQuota,
    describe,
    require_extra,
    require_local_extra,
    unknown,
)
from mage_sdk.support.logging import log
from mage_sdk.support.seeds import derive_seed
from mage_sdk.support.sequences import shared_length
from mage_sdk.support.signatures import get_signature
from mage_sdk.support.sources import import_file, imported_files, reload_edited, source_hash, unchanging_code
from mage_sdk.support.specs import (
    Factory,
    Spec,
    one_of,
    portable,
    probability,
    real_number,
    true_or_false,
    whole_number,
)
from mage_sdk.support.thinking import without_thinking
from mage_sdk.support.threads import result_of, task_group
from mage_sdk.support.validation import Settings, explained, read_file, read_versioned
from mage_sdk.support.watchdog import watchdog
