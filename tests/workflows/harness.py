"""Real `reslens` processes, on a tiny model that a test can hold still in the middle of a shard."""

import json
import os
import random
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from reslens.storage.database import Database
from tests.tiny import tiny_model, tiny_tokenizer

RESLENS = [sys.executable, "-m", "reslens"]
EXAMPLES = 400
HUB_ID = "bench/pausing"

# On loading it notes its process, hub token and niceness. After some shards it waits while `pause`
# exists, and notes where. It fails while `broken` exists.
_MODEL_CODE = """
import os, pathlib, time
from transformers import GPT2Config, GPT2LMHeadModel
SIGNALS = pathlib.Path({signals!r})
if "PRETEND_GPUS" in os.environ:
    from reslens.tasks.models import devices
    devices.pick_device = lambda asked: "cpu"

class Config(GPT2Config):
    model_type = "pausing"

class Model(GPT2LMHeadModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.calls = 0
        self.register_forward_pre_hook(Model.wait)

    def wait(self, _):
        if (SIGNALS / "broken").exists():
            raise RuntimeError("CUDA error: unspecified launch failure")
        self.calls += 1
        if self.calls == 1:
            (SIGNALS / f"loaded-{{os.getpid()}}").write_text(os.environ.get("HF_TOKEN", ""))
            (SIGNALS / f"niceness-{{os.nice(0)}}").touch()
        while self.calls > 24 and (SIGNALS / "pause").exists():
            (SIGNALS / f"paused-{{os.getpid()}}").touch()
            (SIGNALS / f"host-{{os.uname().nodename}}").touch()
            time.sleep(0.05)
"""


def until(condition, what, patience=600):
    """Patience only ends a test that would hang."""
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.1)
    return found


def family_of(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def query(path, sql):
    with Database(path).reading() as connection:
        return connection.execute(sql).fetchall()


def rows_of(path, where="true"):
    views = ("predictions", "layers", "tokens", "skipped")
    columns = "COLUMNS(lambda c: c NOT IN ('run_id', 'alternatives', 'answers'))"
    return {v: query(path, f"SELECT {columns} FROM {v} WHERE {where} ORDER BY ALL") for v in views}


def assert_same_rows(found, expected):
    for view, rows in expected.items():
        assert found[view] == [pytest.approx(row, abs=1e-4) for row in rows], view


def assert_part_of(path, unbroken):
    """Each example that is stored has all the rows that the unbroken run has for it."""
    found = rows_of(path)
    stored = {row[0] for view in ("predictions", "skipped") for row in found[view]}
    part = {view: [row for row in rows if row[0] in stored] for view, rows in unbroken.items()}
    assert_same_rows(found, part)


class Command:
    def __init__(self, words, log, env, folder=None):
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                list(map(str, words)),
                stdout=out,
                stderr=err,
                env=env,
                cwd=folder,
                start_new_session=True,
                # As at a terminal. Tests started in the background would pass on "ignore Ctrl-C".
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def until(self, condition, what):
        """Fails as soon as the command ends without it."""

        def holds():
            has_ended = self.process.poll() is not None
            found = condition()
            assert found or not has_ended, f"never saw {what}:\n{self.out}{self.err}"
            return found

        return until(holds, what)

    def until_said(self, text):
        self.until(lambda: text in self.err + self.out, repr(text))

    def finish(self, code=0):
        assert self.process.wait(900) == code, self.err
        return self.out


class Bench:
    """The model is in a hub cache of its own, so it loads by id and offline."""

    def __init__(self, folder):
        self.folder, self.signals, self._commands = folder, folder / "signals", []
        repository = folder / "hub" / f"models--{HUB_ID.replace('/', '--')}"
        snapshot = repository / "snapshots" / ("f" * 40)
        tiny_model().save_pretrained(snapshot)
        tiny_tokenizer().save_pretrained(snapshot)
        config = json.loads((snapshot / "config.json").read_text()) | {"model_type": "pausing"}
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        (snapshot / "config.json").write_text(json.dumps(config))
        (snapshot / "own.py").write_text(_MODEL_CODE.format(signals=str(self.signals)))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(snapshot.name)
        self.env = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        for library in ("tokenizers", "torch", "yaml", "random"):  # commands start in this folder
            (folder / f"{library}.py").write_text("raise SystemExit('the user\\'s own file')")

        rng, words = random.Random(0), ["the", "cat", "dog", "river", "city", "zq", "東京"]
        prompts = [" ".join(rng.choices(words, k=6)) for _ in range(EXAMPLES - 2)]
        rows = [{"prompt": p, "answer": rng.sample(words, 2)} for p in [*prompts, "", "zq " * 400]]
        self.data = folder / "prompts.jsonl"
        self.data.write_text("\n".join(map(json.dumps, rows)))

    def reset(self):
        shutil.rmtree(self.signals, ignore_errors=True)
        self.signals.mkdir()

    def words(self, database, *more):
        model = ["--model", HUB_ID, "--trust-remote-code", "--dataset", self.data]
        return [*RESLENS, "run", *model, "--shard-tokens", 60, "--db", database, *more]

    def start(self, database, *more, env=None):
        return self.launch(self.words(database, *more), env)

    def launch(self, words, env=None):
        log = self.folder / f"log-{time.monotonic_ns()}"
        self._commands.append(Command(words, log, self.env | (env or {}), self.folder))
        return self._commands[-1]

    def start_and_hold(self, database, *more, replicas=1, env=None, under=()):
        """Returns once more rows are stored and `replicas` stand still inside a shard."""
        before = self.stored(database) if database.exists() else 0
        self.hold()
        command = self.launch([*under, *self.words(database, *more)], env)
        command.until(lambda: len(self.pids("paused")) >= replicas, "the replicas pause")
        until(lambda: self.stored(database) > before, "rows")
        return command

    def hold(self):
        self.reset()
        (self.signals / "pause").touch()

    def release(self):
        (self.signals / "pause").unlink()

    def pids(self, state):
        return [int(path.name.partition("-")[2]) for path in self.signals.glob(f"{state}-*")]

    def paused_hosts(self):
        return {path.name.removeprefix("host-") for path in self.signals.glob("host-*")}

    @staticmethod
    def stored(database):
        return query(database, "SELECT count(*) FROM predictions")[0][0]

    def stop_all(self):
        while self._commands:
            kill_all(family_of(self._commands.pop().process))
