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

# It notes its process and hub token on loading, and after some shards waits while `pause` exists.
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
        self.calls += 1
        if self.calls == 1:
            (SIGNALS / f"loaded-{{os.getpid()}}").write_text(os.environ.get("HF_TOKEN", ""))
        while self.calls > 24 and (SIGNALS / "pause").exists():
            (SIGNALS / f"paused-{{os.getpid()}}").touch()
            time.sleep(0.05)
"""


def until(condition, what, patience=180):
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

    def finish(self, code=0):
        assert self.process.wait(300) == code, self.err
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

    def start_and_hold(self, database, *more, replicas=1, env=None):
        """Returns once more rows are stored and `replicas` stand still inside a shard."""
        before = self.stored(database) if database.exists() else 0
        self.reset()
        (self.signals / "pause").touch()
        command = self.start(database, *more, env=env)

        def held():
            assert command.process.poll() is None, command.err
            return len(self.pids("paused")) >= replicas

        until(held, "the replicas pause")
        until(lambda: self.stored(database) > before, "rows")
        return command

    def release(self):
        (self.signals / "pause").unlink()

    def pids(self, state):
        return [int(path.name.partition("-")[2]) for path in self.signals.glob(f"{state}-*")]

    @staticmethod
    def stored(database):
        return query(database, "SELECT count(*) FROM predictions")[0][0]

    def stop_all(self):
        while self._commands:
            kill_all(family_of(self._commands.pop().process))
