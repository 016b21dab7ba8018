import json
import subprocess
import sys
from decimal import Decimal

import pytest

from arena import Recorder, load_run, rate, write_report
from arena.rating.results import read_results
from arena.reports.pages import render_page
from arena.reports.replays import Replays
from mage_sdk import Agent, Blocking, FunctionModel, LocalModel, MageError, Memory
from tests.support.commands import command, contents, refusal
from tests.support.toys import scripted
from tests.support.training import metrics

SELLER = Agent(FunctionModel(lambda request: "Ninety."), decide="reply", memory="history")
WRITER = """
import sys
from arena import Recorder
from mage_sdk import Agent, Blocking, FunctionModel

folder, worker = sys.argv[1:]
agent = Agent(FunctionModel(lambda request: "Ninety."), decide="reply")
print(flush=True)
input()
recorder = Recorder(folder, agent, name=f"seller-{int(worker) % 2}", reward_range=(0, 100))
with Blocking() as blocking:
    for number in range(30):
        player = blocking.player(agent, record=True)
        player.act("Well?")
        player.end_episode(None)
        subject, tags = f"{worker}-{number}", {"worker": worker}
        recorder.reward(recorder.add(player.last_episode, subject=subject, tags=tags), number)
        if number % 3 == 0:
            assert recorder.erase(subject) == 1
"""


@pytest.fixture
def blocking():
    with Blocking() as running:
        yield running


@pytest.fixture
def recorder(tmp_path):
    return Recorder(tmp_path / "récord [1]", SELLER, name="seller", reward_range=(0, 10))


@pytest.fixture
def episode(blocking):
    def play(reward, text="Well?", agent=SELLER):
        player = blocking.player(agent, "RULES", record=True)
        player.act(text)
        player.end_episode(reward, "Done.")
        return player.last_episode

    return play


def test_the_record_is_what_the_model_saw_though_the_player_is_restored_at_each_turn(blocking, tmp_path):
    def restored():
        saved = Memory.model_validate_json(player.memory.model_dump_json())
        return blocking.player(agent, "RULES", recall=saved, record=True)

    model = scripted("10", "90", "85", "<remark>firm</remark>", "95")
    agent = Agent(model, decide="reply", memory="both")
    recorder = Recorder(tmp_path, agent, reward_range=(0, 10))
    player = blocking.player(agent, "RULES", record=True)
    player.act("One.")
    player.reject("too low")
    player.observe("A tip.", 1)
    player = restored()
    player.act("Two.")
    player = restored()
    player.end_episode(5, "Sold.")
    recorder.add(player.last_episode, tags={"shop": "north", "week": 3})
    player = restored()
    player.act("Three.")
    for again in (restored(), restored()):  # as after a kill between the record and the saved memory
        again.end_episode(2, reflect=False)
        recorder.add(again.last_episode)

    first, second = (run := load_run(tmp_path)).transcripts()
    assert [*first.prompts(), *second.prompts()] == [request.messages for request in model.requests]
    assert [(call.step, call.fault) for call in first.calls] == [(0, "too low"), (0, None), (1, None)]
    assert [call.kind for call in second.calls] == ["reflect", "play"]
    assert [(s.moves[0].seen, s.moves[0].action, s.rewards) for s in first.episodes[0].steps] == [
        ("One.", "90", [1]),
        ("A tip.\nTwo.", "85", [0]),
    ]
    assert [(row["reward"], row["invalid"], row.get("tags.shop")) for row in run.rows()] == [
        (6, 1, "north"),
        (2, 0, None),
    ]
    assert "fault: too low" in command("arena", "show", tmp_path, first.match)[0]
    shown = command("arena", "show", tmp_path, 1)[0]
    assert shown.index("reflects: <remark>firm") < shown.index("plays: 95") and shown.count("Episode") == 1


def test_a_reward_comes_later_from_elsewhere_and_may_be_corrected(recorder, episode):
    late = recorder.add(episode(None))
    recorder.add(episode(2))
    assert rate(load_run(recorder.folder)).warnings == ["episodes that wait for their reward are left out: 1"]
    billing = Recorder(recorder.folder)
    assert billing.pending() == [late]
    for total in (8, 8, 4):
        billing.reward(late, total)
        board = rate(load_run(recorder.folder))
        assert (board.players[0].reward_by_episode, board.warnings) == ([(total + 2) / 2], [])


def test_adding_again_keeps_a_late_reward_unless_the_episode_ended_otherwise(blocking, recorder):
    def add(outcome):
        again = blocking.player(SELLER, recall=player.memory, record=True)
        again.end_episode(None, outcome)
        return recorder.add(again.last_episode, subject="a")

    player = blocking.player(SELLER, record=True)
    player.act("Well?")
    recorder.reward(sale := add("Sold."), Decimal("7.50"))
    assert add("Sold.") == sale and recorder.pending() == []
    assert [row["reward"] for row in load_run(recorder.folder).rows()] == [7.5]
    assert add("Lent.") == sale and recorder.pending() == [sale]
    assert load_run(recorder.folder).rows() == []


def test_the_report_of_a_recording_says_what_it_is(recorder, episode):
    for reward in (1, 2):
        recorder.add(episode(reward))
    page = " ".join(write_report(load_run(recorder.folder)).read_text().split())
    assert ">Recording<" in page and "1 agent · 2 episodes ·" in page
    assert "Tournament" not in page and "Adaptation" not in page


def test_an_unknown_reward_is_not_told_as_zero(blocking):
    player = blocking.player(SELLER)
    player.end_episode(None, "Sold.")
    assert player.memory.news == ("Sold.",)


def test_erasing_leaves_nothing_of_one_subject_and_all_of_the_others(recorder, episode):
    gone = [recorder.add(episode(reward, "SECRET"), subject="../a*") for reward in (1, None)]
    kept = recorder.add(episode(3, "<script>KEPT"), subject="../ab")
    (recorder.folder / "episodes" / f".{gone[1]}.json.draft").write_text("SECRET, cut off by a kill")
    run = load_run(recorder.folder)
    page, results = write_report(run).read_text(), read_results([run])
    (recorder.folder / ".report.html.draft").write_text(page)
    assert "SECRET" in page and "<script>KEPT" not in page

    assert [Recorder(recorder.folder).erase("../a*") for _ in range(2)] == [2, 0]
    stored = b"".join(contents(recorder.folder).values())
    assert b"SECRET" not in stored and b"../a" not in stored
    assert [transcript.match for transcript in run.transcripts()] == [kept]
    assert "SECRET" not in json.dumps(Replays([run], results).data())  # a report that had begun
    with pytest.raises(MageError, match="may have been erased"):
        recorder.reward(gone[1], 1)


@pytest.mark.parametrize("is_concurrent", [True, False])
@pytest.mark.parametrize("is_first", [True, False])
def test_no_report_keeps_an_erased_subject(recorder, episode, tmp_path, monkeypatch, is_concurrent, is_first):
    other = Recorder(tmp_path / "other", SELLER, name="seller", reward_range=(0, 10))
    other.add(episode(2, "KEPT"))
    recorder.add(episode(1, "SECRET"), subject="customer")
    erased_counts = []

    def render_and_erase(*arguments, **context):
        if is_concurrent and not erased_counts:
            erased_counts.append(recorder.erase("customer"))
        return render_page(*arguments, **context)

    monkeypatch.setattr("arena.reports.report.render_page", render_and_erase)
    report = write_report([load_run(recorder.folder), load_run(other.folder)][:: 1 if is_first else -1])
    assert "KEPT" in report.read_text()
    assert (erased_counts or [recorder.erase("customer")]) == [1]
    assert b"SECRET" not in b"".join(contents(tmp_path).values())


def test_rewritten_files_keep_their_mode(recorder, episode):
    episode_id = recorder.add(episode(1))
    paths = [write_report(load_run(recorder.folder)), *recorder.folder.rglob("*.json")]
    for path in paths:
        path.chmod(0o640)
    Recorder(recorder.folder, SELLER, name="second", reward_range=(0, 10)).reward(episode_id, 2)
    write_report(load_run(recorder.folder))
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o640] * 3


def test_a_float32_rounding_error_is_within_the_reward_range(recorder, episode):
    recorder.add(episode(10.000000149))
    assert [transcript.rewards for transcript in load_run(recorder.folder).transcripts()] == [[[10]]]


@pytest.mark.slow
def test_several_processes_start_one_folder_and_write_reward_and_erase_at_once(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(n)], **pipes) for n in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    run = load_run(tmp_path)
    assert sorted(run.config.players) == ["seller-0", "seller-1"]
    assert sorted((row["tags.worker"], row["reward"]) for row in run.rows()) == [
        (worker, number) for worker in "012" for number in range(30) if number % 3
    ]
    assert "60 matches, 0 errors" in command("arena", "rate", tmp_path)[0]


def test_mistakes_are_refused_and_change_nothing(recorder, episode, tmp_path):
    folder, known, other = recorder.folder, recorder.add(episode(1)), Agent(SELLER.model, system="New")
    bots = ["arena", "run", "--game=kuhn", "--bot=nash", "--bot=random", "--set=matches=1", "--out"]
    command(*bots, tmp_path / "bots")
    before = contents(tmp_path)
    for wrong, message in [
        (lambda: recorder.add(episode(11)), "reward_range of 0 to 10, not 11"),
        (lambda: recorder.add(episode(1), tags={"a": [1]}), "tags.a"),
        (lambda: recorder.add(episode(1), tags={"round": "x"}), "the arena's own"),
        (lambda: recorder.add(episode(1), tags={"a": "\ud800"}), "not valid Unicode"),
        (lambda: recorder.add(episode(1), tags=5), "tags: should be a table"),
        (lambda: Recorder(folder, SELLER, name="\ud800", reward_range=(0, 10)), "valid Unicode"),
        (lambda: Recorder(folder, SELLER.model, reward_range=(0, 10)), "takes an Agent"),
        (lambda: Recorder(folder / "run.json/a", SELLER, reward_range=(0, 10)), "run.json is a file"),
        (lambda: recorder.add(episode(1), subject=7), "a subject is a text"),
        (lambda: recorder.add(Memory()), "last_episode"),
        (lambda: recorder.reward(known, float("nan")), "not nan"),
        (lambda: recorder.reward("../run", 1), "not an episode's id"),
        (lambda: Recorder(folder).add(episode(1)), "give the Recorder their agent"),
        (lambda: Recorder(folder, SELLER), "lowest and highest reward, not None"),
        (lambda: Recorder(folder, SELLER, reward_range=(0, 1)), "has the reward_range"),
        (lambda: Recorder(folder, other, name="seller", reward_range=(0, 10)), "system was absent"),
        (lambda: Recorder(tmp_path / "bots", SELLER, reward_range=(0, 1)), "holds a tournament"),
        (lambda: Recorder(folder / "episodes", SELLER, reward_range=(0, 1)), "a folder of its own"),
        (lambda: Recorder(tmp_path / "none"), "not a run folder"),
    ]:
        with pytest.raises(MageError, match=message):
            wrong()
    assert "no rules to replay" in refusal("arena", "verify", folder)
    assert "an application's recording" in refusal(*bots, folder)
    assert {path: data for path, data in contents(tmp_path).items() if path.suffix != ".lock"} == {
        path: data for path, data in before.items() if path.suffix != ".lock"
    }
    (folder / "episodes" / f"{known}.json").write_text("{")
    for reader in (["rate", folder], ["show", folder, 0]):
        assert f"{known}.json is damaged" in refusal("arena", *reader)


def test_an_empty_recording_is_rated_and_reported(recorder):
    assert "0 matches" in command("arena", "rate", recorder.folder)[0]
    command("arena", "report", recorder.folder)


def test_any_models_recording_is_imitated_and_not_updated_on(recorder, episode, tiny, tmp_path):
    for reward in (1, 8, 9, None):
        recorder.add(episode(reward))
    options = [recorder.folder, "--player=seller", "--out", tmp_path / "out"]
    assert "no token ids" in refusal("trainer", "update", *options)
    command("trainer", "imitate", *options, "--model", tiny, "--min-reward=5")
    first, _, last = metrics(tmp_path / "out")
    assert first["calls"] == 2 and last["loss"] < first["loss"]


def test_updates_on_recordings_raise_what_was_paid_and_leave_out_older_weights(blocking, tiny, tmp_path):
    def serve(model, folder, recall=None):
        agent = Agent(model, reflection={"max_tokens": 4})
        recorder, memories = Recorder(folder, agent, reward_range=(0, 1)), []
        for seed in range(16):
            player = blocking.player(agent, seed=seed, recall=None if seed else recall, record=True)
            move = player.act("Well?", ["pass", "bet"])
            player.end_episode(None)
            recorder.reward(recorder.add(player.last_episode, subject=str(seed)), move.action == "bet")
            memories.append(player.memory)
        return memories[0]

    def odds_of_bet(folder):
        calls = (t.calls[0] for t in load_run(folder).transcripts())
        return next(sum(call.logprobs) for call in calls if call.action == "bet" and call.kind == "play")

    base, out = blocking.open(LocalModel(tiny, dtype="float32")), tmp_path / "out"
    options = ["--player=agent", "--out", out, "--set=loss.entropy=0"]
    memory = serve(base, tmp_path / "first")
    command("trainer", "update", tmp_path / "first", *options)
    tuned = base.with_adapter(out / "adapter")
    with pytest.raises(MageError, match="policy was"):
        serve(tuned, tmp_path / "first")
    serve(tuned, tmp_path / "second", memory)
    assert odds_of_bet(tmp_path / "second") > odds_of_bet(tmp_path / "first")
    assert "1 episodes have calls of other" in command("trainer", "update", tmp_path / "second", *options)[1]
    assert [(line["matches"], line["logprob_gap"] < 1e-4) for line in metrics(out)] == [
        (16, True),
        (15, True),
    ]
