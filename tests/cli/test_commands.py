"""The four commands, from the arguments to the output and the exit status."""

import json
import os
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn

import stillrun
from benchmarks.workloads import LARGE, SMALL, build, mlp
from stillrun._bench import harness
from stillrun._cli.main import main
from stillrun._compat import torchscript as jit

COMMANDS = {"check": [], "bench": ["--seconds=0.01"], "explain": [], "profile": []}
INPUT = "--input=float32:2x8"

Pair = namedtuple("Pair", ["left", "right"])


class SingularValues(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals((x + 1).relu()) * 2


class Printing(nn.Module):
    def forward(self, x):
        print("called")
        return x / 0


class Pairing(nn.Module):
    def forward(self, x, *, scale):
        return Pair(x * scale, {"sum": x.sum(), "all": [x + 1]})


@pytest.fixture
def run(capfd):
    def command(name, *arguments):
        status = main([name, *map(str, arguments), *COMMANDS[name]])
        return status, *capfd.readouterr()

    return command


@pytest.fixture
def run_json(run):
    def command(*arguments, status=0):
        got, out, err = run(*arguments, "--json")
        assert got == status, err + out
        return json.loads(out, parse_constant=pytest.fail)

    return command


@pytest.fixture
def saved(tmp_path):
    def save(model):
        path = tmp_path / "mod\u00e8le [red] $x_$.pt"
        jit.script(model.eval()).save(path)
        return path

    return save


@pytest.fixture
def path(saved):
    return saved(mlp(8, 16, 16, 3))


@pytest.mark.parametrize("workload", SMALL | LARGE)
def test_each_command_works_on_a_saved_workload(workload, saved, run_json, tmp_path, monkeypatch):
    model, args = build(workload)
    torch.save(args, tmp_path / "inputs.pt")
    given = (saved(model), "--input", tmp_path / "inputs.pt")
    monkeypatch.setattr(harness, "CHECKING_SECONDS", 0)

    assert run_json("check", *given)["ok"]
    assert run_json("bench", *given, "--peers")["runners"]["stillrun"]["p50_us"] > 0
    plan, times = run_json("explain", *given), run_json("profile", *given)
    assert [step["kernel"] for step in plan["steps"]] == [step["kernel"] for step in times["steps"]]
    assert sum(step["share"] for step in times["steps"]) == pytest.approx(1)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_export_runs_on_its_own_examples(command, run, tmp_path):
    torch.export.save(torch.export.export(mlp(8, 3), (torch.ones(2, 8),)), tmp_path / "model.pt2")
    status, out, err = run(command, tmp_path / "model.pt2")
    assert status == 0, err
    assert out and "failed" not in out


@pytest.mark.parametrize("command", COMMANDS)
def test_a_saved_model_keeps_its_python_signature(command, run, tmp_path):
    stillrun.compile(torch.export.export(Pairing(), (torch.ones(2, 8),), {"scale": torch.ones(8)})).save(tmp_path / "m")
    status, out, err = run(command, tmp_path / "m", INPUT, "--input=scale=float:8")
    assert status == 0, err
    assert "wrong" not in out


@pytest.mark.parametrize("command", COMMANDS)
def test_a_state_dict_gets_one_line(command, run, tmp_path):
    torch.save(mlp(8, 3).state_dict(), tmp_path / "weights.pt")
    status, out, err = run(command, tmp_path / "weights.pt", INPUT, "--json")
    assert (status, out) == (2, "")
    assert "is a state_dict" in err and err.count("\n") == 1


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("inputs", "cause"), [([], "Give an --input"), (["--input=float:2x9"], "2x9")])
def test_inputs_that_do_not_fit_are_bad_usage(command, run, path, inputs, cause):
    status, out, err = run(command, path, *inputs)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize("value", [100.0, float("nan")])
def test_a_wrong_answer_exits_with_one_and_its_place(command, value, run_json, path, monkeypatch):
    wrong = jit.load(path)
    wrong.state_dict()["4.bias"][2] = value
    monkeypatch.setattr(stillrun, "load", lambda *_, **__: stillrun.compile(wrong))
    document = run_json(command, path, "--input=float:1x8", status=1)
    assert not document["ok"] and "[0, 2]" in json.dumps(document)


def test_bench_has_the_quick_peers_by_default(run_json, path):
    document = run_json("bench", path, INPUT, "--threads=2")
    statuses = {name: result["status"] for name, result in document["runners"].items()}
    assert statuses == dict.fromkeys(["stillrun", "original", "ts-frozen", "static-runtime"], "ok")
    assert document["threads"] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_what_a_model_prints_stays_out_of_the_json(command, run, saved):
    status, out, err = run(command, saved(Printing()), INPUT, "--json")
    assert status == 0 and json.loads(out)
    assert "called" in err


def test_explain_shows_fusion_source_and_the_reason_of_a_fallback(run, run_json, saved):
    path = saved(SingularValues())
    (fallback,) = (step for step in run_json("explain", path, INPUT)["steps"] if step["kernel"] == "fallback")
    _, out, _ = run("explain", path, INPUT)
    assert all(part in out for part in ("add, relu", "f32[2,8]", "test_commands.py:", fallback["reason"], "arena"))


def test_explain_tells_why_a_step_runs_in_aten(run, run_json, saved):
    path, doubles = saved(nn.LayerNorm(8).double()), "--input=float64:2x8"
    (step,) = run_json("explain", path, doubles)["steps"]
    _, out, _ = run("explain", path, doubles)
    assert f"Step 0, layer_norm, runs in ATen: {step['reason']}\nNo step falls back." in out and step["reason"]


@pytest.mark.parametrize("command", ["explain", "profile", "bench"])
def test_tables_fit_a_narrow_terminal_and_cut_nothing(command, run, path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, _ = run(command, path, INPUT)
    assert max(map(len, out.splitlines())) <= 80 and "\N{HORIZONTAL ELLIPSIS}" not in out


@pytest.mark.parametrize("command", ["explain", "bench"])
def test_a_plot_has_the_name_of_the_model_as_text(command, run, path, tmp_path):
    assert run(command, path, INPUT, "--plot", tmp_path / "plot.svg")[0] == 0
    assert path.name in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("name", "cause"), [("plot.txt", "suffix"), ("absent/plot.png", "no folder")])
def test_a_bad_plot_path_is_refused_before_the_work(run, path, tmp_path, name, cause):
    status, out, err = run("bench", path, INPUT, "--plot", tmp_path / name)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_json_needs_no_extra_and_the_rest_says_what_to_install(run, run_json, path, monkeypatch):
    for name in {"rich", "matplotlib", *sys.modules}:
        if name.partition(".")[0] in ("rich", "matplotlib"):
            monkeypatch.setitem(sys.modules, name, None)
    for name in ("tables", "plots"):
        monkeypatch.delitem(sys.modules, f"stillrun._cli.{name}", raising=False)
    assert run_json("bench", path, INPUT)["ok"]
    for more in ([], ["--json", "--plot=plot.png"]):
        status, _, err = run("explain", path, INPUT, *more)
        assert status == 2 and "stillrun[cli]" in err


def test_a_model_in_training_mode_is_pointed_out(run, tmp_path):
    jit.script(nn.Dropout()).save(tmp_path / "model.pt")
    assert "training mode" in run("explain", tmp_path / "model.pt", INPUT)[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  stillrun {command} model" in capsys.readouterr().out


def test_as_a_program_it_prints_json_and_no_warning(path):
    command = [sys.executable, "-m", "stillrun", "bench", path, INPUT, "--seconds=0.01", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONWARNINGS": "default"})
    assert done.returncode == 0 and json.loads(done.stdout)["ok"]
    assert "timing" in done.stderr and "torch.jit" not in done.stderr and "TorchScript" not in done.stderr
