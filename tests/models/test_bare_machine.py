"""The commands for a GPU machine that has only torch, transformers, triton, numpy and pyarrow."""

import builtins
import importlib
import socket
import sys

import pytest

OURS = {"reslens", "tests", "benchmarks"}
INSTALLED = {"torch", "transformers", "triton", "numpy", "pyarrow"}
INSTALLED |= {"huggingface_hub", "jinja2", "regex", "safetensors", "tokenizers"}  # with those


def our_modules():
    return [name for name in sys.modules if name.partition(".")[0] in OURS]


@pytest.fixture
def bare_import(monkeypatch):
    """Imports our modules anew. They then find no other package, and no network."""
    real_import = builtins.__import__
    allowed = OURS | INSTALLED | sys.stdlib_module_names

    def guarded(name, globals=None, *args, **kwargs):
        importer = (globals or {}).get("__name__") or ""
        if importer.partition(".")[0] in OURS and name.partition(".")[0] not in allowed:
            raise ModuleNotFoundError(f"{importer} imports {name}, which a bare machine lacks")
        return real_import(name, globals, *args, **kwargs)

    earlier = {name: sys.modules.pop(name) for name in our_modules()}
    monkeypatch.setattr(builtins, "__import__", guarded)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it uses the network"))
    yield importlib.import_module
    for name in our_modules():
        del sys.modules[name]
    sys.modules.update(earlier)


def test_the_cuda_checks_pass(bare_import, monkeypatch, capsys):
    checks = bare_import("tests.cuda_checks")
    small = "a small model", checks.tiny_model().to(checks.DEVICE)
    monkeypatch.setattr(checks.check, "_random_gpt2", lambda *_: small)
    monkeypatch.setattr(checks.check, "_FAMILIES", {"gpt2": {}})
    monkeypatch.setattr(checks.check.throughput, "_SHORTEST_TIMING", 1e-6)
    monkeypatch.setattr(checks.check.throughput, "matrix_rate", lambda *_: 1e9)
    monkeypatch.setattr(sys, "argv", ["cuda_checks", "--dtype", "float32"])
    status, said = checks.main(), capsys.readouterr().out
    assert status == 0 and "right on every path" in said, said


def test_the_benchmark_of_gpt2_xls_shape_runs(bare_import, monkeypatch, capsys):
    xl = bare_import("benchmarks.xl")
    xl.CONFIG.update({"n_layer": 1, "n_embd": 8, "n_head": 1})
    monkeypatch.setattr(bare_import("reslens.tasks.lens.throughput"), "matrix_rate", lambda *_: 1e9)
    monkeypatch.setattr(sys, "argv", ["xl", "--prompts", "4", "--repeats", "1"])
    xl.main()
    assert "times the floor" in capsys.readouterr().out
