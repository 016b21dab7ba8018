"""Makes the files that a release stores, as its users would, and reads what becomes of them."""

import shutil
from contextlib import suppress

import anyio
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import trainer
from arena import Recorder, elo_history, load_run, rate
from mage_sdk import load_agent, load_game
from tests.releases.plays import ON_CPU, SHOP
from tests.releases.storage import read
from tests.support.commands import command
from tests.support.server import StandIn, completion, error

LEARNING_RATE = 0.01
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
BOT = """def bold(observation, rng, share=0.5):
    return observation.actions[rng.random() < share]
"""
LOCAL = 'dtype = "float32"\ndevice = "cpu"\ncache_mb = 16'
TRAINING = f"""game = "kuhn"
episodes = 2
updates = 2
groups = 1
group_size = 4
credit.anchor = "episode"
optimizer.learning_rate = {LEARNING_RATE}
"""
CONFIGS = {
    "tournament": f"""game = "kuhn"
episodes = 2
matches = 2
[players]
nash.bot = "nash"
random.bot = "random"
mine.bot = "bots.py:bold(share=0.7)"
[players.local]
model = "./model"
memory = "history"
{LOCAL}
""",
    "served": """game = "kuhn"
episodes = 1
matches = 2
concurrency = 1
budget_money = 5.0
[players]
random.bot = "random"
served = { model = "any", prompt_price = 1.0, reply_price = 2.0, attempts = 1 }
""",
    "lora": f"""{TRAINING}draw = "priority"
optimizer.rank = 2
loss.kl = 0.1
validation = {{ every = 1, matches = 1 }}
[agent]
model = "./model"
system = "Be bold."
memory = "both"
reflection.max_tokens = 3
temperature = 0.9
top_k = 8
{LOCAL}
""",
    "full": f"""{TRAINING}optimizer.tune = "full"
[agent]
model = "./model"
memory = "history"
{LOCAL}
""",
    "population": f"""{TRAINING}optimizer.rank = 1
optimizer.top_layers = 1
opponents.random.bot = "random"
population = {{ size = 2, every = 1, matches = 1 }}
[agent]
model = "./model"
memory = "none"
{LOCAL}
""",
    "continued": f"""{TRAINING}seed = 2
[agent]
agent = "./lora"
{LOCAL}
""",
    "collect": f"""game = "kuhn"
episodes = 2
matches = 1
repeats = 4
seats = "alternate"
opponents.random.bot = "random"
[players.learner]
agent = "./updated"
{LOCAL}
""",
}
CONFIGS["until"] = """game = "kuhn"
episodes = 4
matches = 10
until = "best"
[players]
nash.bot = "nash"
random.bot = "random"
conservative.bot = "conservative"
"""
LORA = "optimizer.rank = 1\noptimizer.top_layers = 1"
METHODS = {
    "sge": f"""method = "sge(failure_chance=0.5, success_chance=0.5)"
deals = "replay"
agent.strategy = "plan(max_tokens=3)"
{LORA}""",
    "rema": f"""method = "rema(switch_every=1)"
agent.strategy = "plan(planner=True, max_tokens=3)"
optimizer.roles = ["plan"]
{LORA}""",
    "sac-glam": f"""method = "sac-glam(batch_size=8, moves_per_step=4, critic_width=4, warm_up=1, tau=0.5)"
{LORA}""",
    "stepagent": f"""method = "stepagent(reflection='inverse', warm_start=0, discriminator_width=4)"
{LORA}""",
    "metacure": f"""method = "metacure(intrinsic_weight=1.0)"
{LORA}""",
    "graph-memory": """method = "graph-memory(build=1, top=1, write=False, strategies=['Bet.', 'Pass.'])"
""",
    "muon": """optimizer.tune = "full"
optimizer.algorithm = "muon"
""",
}
"""The keys of a run for each method or optimizer that stores state of its own."""
for name, keys in METHODS.items():
    agent_keys = "".join(f"agent.{line}\n" for line in ['model = "./model"', *LOCAL.splitlines()])
    learning_rate = "" if name == "graph-memory" else f"optimizer.learning_rate = {LEARNING_RATE}\n"
    # MetaCURE's predictors pay only for a history that recurs, which takes more groups.
    CONFIGS[name] = f"""game = "kuhn"
episodes = 2
updates = 2
groups = {8 if name == "metacure" else 2}
group_size = 4
agent.memory = "history"
{agent_keys}{learning_rate}{keys}
"""
SMALL = f"--set=optimizer.rank=1 --set=optimizer.top_layers=1 --set=optimizer.learning_rate={LEARNING_RATE}"
IMITATE = (
    f"trainer imitate @/tournament --player=nash --model=@/model --out=@/imitated {SMALL} "
    "--set=agent.dtype=float32 --set=agent.device=cpu"
)
UPDATE = f"--player=learner --out=@/updated {SMALL} --set=method=lamer"
RUNS = ("lora", "full", "population", "continued", *METHODS)
GOING_ON = {
    **{name: {"learn": f"trainer run @/{name}.toml --out=@/{name}"} for name in RUNS},
    "imitated": {"learn": f"{IMITATE} --set=updates=2"},
    "updated": {
        "play": "arena run @/collect.toml --out=@/collected",
        "learn": f"trainer update @/collected {UPDATE}",
    },
}
"""The command lines that take each training folder one update further."""
AGENTS = (*GOING_ON, "lora@1", "lora@best", "export")


def run(line, root):
    """Run a command line in which `@/` stands for the folder `root`. It must give no warning."""
    _, complaints = command(*(word.replace("@/", f"{root}/") for word in line.split()))
    assert "warning:" not in complaints, (line, complaints)


def make_files(root):
    _make_model(root / "model")
    (root / "bots.py").write_text(BOT, "utf-8")
    for name, text in CONFIGS.items():
        (root / f"{name}.toml").write_text(text, "utf-8")
    command("arena", "run", root / "tournament.toml", "--out", root / "tournament", "--pilot=1")
    command("arena", "run", root / "until.toml", "--out", root / "until")
    with StandIn() as server:
        bet = completion("<action>bet</action>")
        server.answer_in_turn(bet, bet, error(400, "not now"), bet)
        resume_served(root, server, status=1)
    for name in RUNS:
        with suppress(_Stop):
            anyio.run(_train_once, root, name)
    run(f"{IMITATE} --set=updates=1", root)
    run(f"trainer update @/full/updates/000001 {UPDATE}", root)
    run("trainer export @/lora --out=@/export", root)
    anyio.run(_record, root)


def resume_served(root, server, status=0):
    address = f"--set=players.served.base_url={server.url}"
    command("arena", "run", root / "served.toml", "--out", root / "served", address, status=status)


def resume_until(root):
    """Raise the cap of the `until` run, and return its leaderboard."""
    command("arena", "run", root / "until.toml", "--out", root / "until", "--set=matches=30")
    return rate(load_run(root / "until"))


class _Stop(Exception):
    pass


async def _train_once(root, name):
    def stop(metrics):
        raise _Stop

    await trainer.train(trainer.load_config(root / f"{name}.toml"), root / name, on_update=stop)


def _make_model(folder):
    vocabulary = Tokenizer(models.BPE())
    vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary.decoder = decoders.ByteLevel()
    merges = trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    vocabulary.train_from_iterator([load_game("kuhn").rules(0), *["system", "user", "assistant"] * 3], merges)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        tie_word_embeddings=True,
        initializer_range=0.3,  # wide weights let a change of the prompt show in the probabilities
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def seller(root):
    return load_agent(root / "lora", **ON_CPU)


def recorder(root, agent):
    return Recorder(root / "recording", agent, name="seller", reward_range=(0, 60))


async def _record(root):
    """One episode is paid, one waits for its reward, and the memory is saved in the middle of a third."""
    async with seller(root) as agent:
        player, sales = agent.player(SHOP, seed=2, record=True), recorder(root, agent)
        for number, reward in enumerate((40, None)):
            await player.act("The buyer offers 60.", ["accept", "refuse"])
            await player.end_episode(reward, "The buyer leaves. Adiós.")
            sales.add(player.last_episode, subject=f"buyer-{number}", tags={"shop": "north", "day": number})
        await player.act("The buyer offers 70.", ["accept", "refuse"])
        await player.reject("think again")
        player.observe("The buyer pays for a bell.", reward=3)
        (root / "memory.json").write_text(player.memory.model_dump_json(), "utf-8")


def cut_off(log, target):
    """Leave in `target` what a kill in the middle of this run folder's third match would have left."""
    shutil.copytree(log, target)
    lines = (log / "matches.jsonl").read_bytes().splitlines(keepends=True)
    (target / "matches.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:40])


def run_folders(root):
    return sorted(path.parent for path in root.rglob("run.json"))


def figures(folder):
    logged = load_run(folder)
    return {"board": rate(logged), "rows": logged.rows(), "elo_history": list(elo_history(logged))}


def learners(root, name):
    """The newest checkpoint of each learner in a training folder. Rounding may decide who is champion."""
    folders = sorted((root / name).glob("members/*")) or [root / name]
    return {
        folder.name: max(found) for folder in folders if (found := list(folder.glob("checkpoints/[0-9]*")))
    }


def load_weights(checkpoint):
    """The policy's tensors by name, with the role as a prefix for a role's LoRA. A frozen model has none."""
    return {
        "".join(f"{role}/" for role in path.relative_to(checkpoint).parts[1:-1]) + name: tensor
        for directory in ("adapter", "model")
        for path in (checkpoint / directory).rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def checkpoint_facts(checkpoint):
    agent = read(checkpoint / "agent.json")
    del agent["base_model"]  # a path of this copy
    return {"number": checkpoint.name, "state": read(checkpoint / "state.json"), "agent": agent}
