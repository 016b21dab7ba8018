"""The example service, on a real uvicorn."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException

import pytest

from arena import load_run
from tests.support.commands import ROOT, command, contents, wait_until
from tests.support.server import chunk, completion, error, events, streamed

pytestmark = pytest.mark.slow

CUSTOMERS = [f"customer-{number:03}" for number in range(200)]


class Service:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def workers(self):
        return [int(pid) for pid in re.findall(r"Started server process \[(\d+)\]", self.log.read_text())]

    @contextmanager
    def asked(self, method, path, **body):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request(method, path, json.dumps(body), {"content-type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def send(self, method, path, **body):
        """The status, and the last line."""
        with self.asked(method, path, **body) as response:
            return response.status, json.loads((response.read() or b"null").splitlines()[-1])

    def say(self, name, turn, text="", **more):
        return self.send("POST", f"/customers/{name}/turns", turn=turn, text=text, **more)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def shop(folder, workers=1, model="any", url=""):
    settings = {"SHOP_MODEL": model, "SHOP_BASE_URL": url, "SHOP_DATA": str(folder / "data")}
    with socket.create_server(("127.0.0.1", 0)) as listener, (log := folder / "uvicorn.log").open("w") as out:
        options = [f"--workers={workers}", f"--fd={listener.fileno()}", "--timeout-worker-healthcheck=300"]
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "shop:app", *options],
            env=os.environ | settings,
            stdout=out,
            stderr=out,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        service = Service(process, listener.getsockname()[1], log)
    try:
        wait_until(lambda: log.read_text().count("startup complete") == workers, process)
        yield service
    finally:
        service.kill()
    assert "Traceback" not in log.read_text()


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def heard(body):
    return re.findall(r'says: "(.*)"', "\n".join(message["content"] or "" for message in body["messages"]))


def offer(reply, price):
    return completion(json.dumps({"reply": reply, "price": price}))


def parrot(body):
    """So each answer shows the whole conversation that the model was given."""
    answer = offer(" | ".join(heard(body)), 120 - 10 * len(heard(body)))
    return streamed(answer) if body.get("stream") else answer


def test_200_customers_on_two_workers_go_on_after_a_kill(server, tmp_path):
    def expected(name, turn):
        reply = " | ".join(f"{name} {n}" for n in range(1, turn + 1))
        return 200, {"turn": turn, "reply": reply, "price": 120 - 10 * turn, "sale": None}

    def second_turn(name):
        try:
            answered[name] = service.say(name, 2, f"{name} 2")
        except OSError, HTTPException:
            return

    def only_the_first_half(body):
        everyone.wait()
        if heard(body)[0] < CUSTOMERS[100]:
            return parrot(body)
        killed.wait()
        return None

    def first_turns_without(worker, names):
        """They reach the model while this worker is paused, so the other one has taken them."""
        due = len(server.requests) + len(names)
        with paused(worker):
            answers = pool.map(lambda name: service.say(name, 1, f"{name} 1"), names)
            wait_until(lambda: len(server.requests) == due, service.process)
        return answers

    def go_on(name):
        last = service.send("GET", f"/customers/{name}")[1]["turn"]
        return last, [service.say(name, turn, f"{name} {turn}") for turn in (2, 3)]

    everyone, killed, answered = threading.Barrier(200, timeout=200), threading.Event(), {}
    with ThreadPoolExecutor(200) as pool:
        with shop(tmp_path, workers=2, url=server.url) as service:
            server.answer = lambda body: (everyone.wait(), parrot(body))[1]
            one, other = service.workers()
            halves = first_turns_without(one, CUSTOMERS[:100]), first_turns_without(other, CUSTOMERS[100:])
            assert [*halves[0], *halves[1]] == [expected(name, 1) for name in CUSTOMERS]

            server.answer = only_the_first_half
            seconds = pool.map(second_turn, CUSTOMERS)
            try:
                wait_until(lambda: len(answered) >= 50, service.process)  # the rest are being saved, or wait
                service.kill()
            finally:
                killed.set()
            list(seconds)
        assert all(answer == expected(name, 2) for name, answer in answered.items())

        server.answer, asked = parrot, len(server.requests)
        with shop(tmp_path, workers=2, url=server.url) as service:
            resumed = dict(zip(CUSTOMERS, pool.map(go_on, CUSTOMERS), strict=True))
            assert len(server.requests) - asked == sum(3 - last for last, _ in resumed.values())
            sales = list(pool.map(lambda name: service.say(name, 4, decision="buy")[1], CUSTOMERS))
            list(pool.map(lambda sale: service.send("PUT", f"/sales/{sale['sale']}", paid=90), sales))

    assert {resumed[name][0] for name in answered} == {2}
    assert {resumed[name][0] for name in CUSTOMERS[100:]} == {1}
    for name, (_, answers) in resumed.items():
        assert answers == [expected(name, 2), expected(name, 3)]
    rows = load_run(tmp_path / "data/recording").rows()
    assert [(row["reward"], row["calls"]) for row in rows] == [(30, 3)] * 200


def test_a_customer_is_refused_a_low_price_remembered_and_forgotten(server, tmp_path):
    with shop(tmp_path, url=server.url) as service:
        server.answer_in_turn(offer("Fine.", 10), offer("Not $10.", 95))
        assert service.say("a", 1, "SECRET: $10?")[1]["price"] == 95
        assert "greater than or equal to 80" in server.requests[-1]["messages"][-1]["content"]
        assert "dry-witted" in server.requests[-1]["messages"][0]["content"]

        server.answer_in_turn(error(400, "broken"))
        assert "send this turn again" in service.say("a", 2, "LOST")[1]["error"]
        server.answer_in_turn(offer("Take it.", 5))
        assert service.say("a", 2, "$5?")[1]["reply"] == "The price is $95."
        assert heard(server.requests[-1]) == ["SECRET: $10?", "$5?"]
        assert [service.say("a", turn, "Other")[1] for turn in (2, 9)] == [
            {"error": "the next turn is 3"}
        ] * 2
        assert [service.say("a", 3, text)[0] for text in ("x" * 1001, "\ud800")] == [422, 422]
        assert service.say("a", 3, decison="buy")[0] == 422

        server.answer_in_turn(completion("<remark>SECRET lowballer</remark>"), offer("You again.", 120))
        bought = service.say("a", 3, decision="buy")[1]
        assert bought["price"] == 95 and service.say("a", 3, decision="buy")[1] == bought
        assert service.say("a", 4, "Hello")[1]["price"] == 120
        assert "- SECRET lowballer" in server.requests[-1]["messages"][0]["content"]
        service.say("b", 1, "Hello")
        assert "SECRET" not in str(server.requests[-1])

        assert service.send("PUT", f"/sales/{bought['sale']}", paid=95)[0] == 204
        assert [row["reward"] for row in load_run(tmp_path / "data/recording").rows()] == [35]
        assert service.send("DELETE", "/customers/a") == (200, {"episodes": 1, "lessons": []})
        assert not any(b"SECRET" in data for data in contents(tmp_path / "data").values())
        assert service.send("PUT", f"/sales/{bought['sale']}", paid=95)[0] == 404
        assert [service.send("GET", f"/customers/{name}")[1]["turn"] for name in "ab"] == [0, 1]


def test_the_seller_heeds_its_playbook_checks_its_stock_and_is_heard_as_it_speaks(server, tmp_path):
    def speaks(goes_on):
        try:
            yield chunk(content='{"reply": "The last')
            while not goes_on.wait(0.01):
                yield chunk(content="")
            yield chunk("stop", content=' one.", "price": 120}')
        finally:
            ended.set()

    call = {"id": "1", "function": {"name": "stock", "arguments": '{"kind": "cargo"}'}}
    looks, heard_it, ended = completion(None, tool_calls=[call]), threading.Event(), threading.Event()
    with shop(tmp_path, url=server.url) as service:
        server.answer_in_turn(events(speaks(threading.Event())))
        with service.asked("POST", "/customers/a/turns", turn=1, text="Never mind") as lines:
            assert json.loads(next(lines)) == {"draft": "The last"}
        assert ended.wait(200) and service.send("GET", "/customers/a")[1]["turn"] == 0

        server.answer_in_turn(streamed(looks), events(speaks(heard_it)))
        with service.asked("POST", "/customers/a/turns", turn=1, text="The cargo bike?") as lines:
            assert json.loads(next(lines)) == {"draft": "The last"}
            heard_it.set()
            assert json.loads([*lines][-1]) == {
                "turn": 1,
                "reply": "The last one.",
                "price": 120,
                "sale": None,
            }
    system, *_, result = server.requests[-1]["messages"]
    assert "Come down by $10 at most" in system["content"] and heard(server.requests[-1]) == [
        "The cargo bike?"
    ]
    assert result == {"role": "tool", "tool_call_id": "1", "content": "1"}


def test_of_two_requests_for_one_turn_one_wins(server, tmp_path):
    both = threading.Barrier(2, timeout=200)
    server.answer = lambda body: (both.wait(), parrot(body))[1]
    with shop(tmp_path, url=server.url) as service, ThreadPoolExecutor(2) as pool:
        won, lost = sorted(
            pool.map(lambda text: service.say("a", 1, text), "xy"), key=lambda r: "error" in r[1]
        )
        assert lost[1] == {"error": "another request took this turn"}
        assert service.send("GET", "/customers/a") == won


@pytest.mark.filterwarnings("ignore:most calls are alone")
def test_a_local_seller_learns_from_its_customers(tiny, tmp_path):
    with shop(tmp_path, model=tiny) as service:
        for name in "ab":
            service.say(name, 1, "Hello")
            service.say(name, 2, "Too dear")
        service.say("a", 3, decision="leave")
        service.send("PUT", f"/sales/{service.say('b', 3, decision='buy')[1]['sale']}", paid=120)
    (seller,) = load_run(recording := tmp_path / "data/recording").config.players
    out, _ = command("trainer", "update", recording, f"--player={seller}", "--out", tmp_path / "new")
    assert "rewards +30.00" in out
