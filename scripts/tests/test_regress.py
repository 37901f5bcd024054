"""The runner, as a process, on gates made for the purpose."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPTS = Path(__file__).parents[1]
TOKEN = "kvdock1:default:" + "ab" * 32
# Leaves the process group and is orphaned, as a daemon is.
DAEMON = "(setsid sleep 600 & echo $! >daemon)"


def start(folder, gates, **environment):
    code = f"""
import pathlib, sys
from regress.gate import Gate, Profile
from regress.runner import Runner
sys.exit(Runner(pathlib.Path.cwd(), True).run("trial", Profile({gates})))
"""
    environment = {**os.environ, "PYTHONPATH": str(SCRIPTS / "lib"), **environment}
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    )


def run(folder, gates, **environment):
    runner = start(folder, gates, **environment)
    return runner.communicate(timeout=120)[0], runner.returncode


def results(folder):
    report = json.loads((folder / "results.json").read_text())
    assert report["schema_version"] == 1
    return report["status"], [
        (gate["name"], gate["status"], gate["reason"]) for gate in report["gates"]
    ]


def is_daemon_alive(folder):
    return Path("/proc", (folder / "daemon").read_text().strip()).exists()


def test_each_gate_is_reported_as_it_went(tmp_path):
    gates = r"""[
        Gate("good", "true"),
        Gate("bad", r"printf '<a> & \033[31m\377\n'; false | true; echo unreached"),
        Gate("absent", "true", needs=(lambda: "no | widget",)),
        Gate("dependent", "true", after="bad"),
    ]"""
    printed, status = run(tmp_path, gates)
    assert status == 1 and "<a> &" in printed and "unreached" not in printed
    assert results(tmp_path) == (
        "failed",
        [
            ("good", "passed", None),
            ("bad", "failed", "it exited with status 1"),
            ("absent", "not_run", "no | widget"),
            ("dependent", "not_run", "bad did not pass"),
        ],
    )
    suite = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "1", "2"]
    assert "<a> &" in suite.find("testcase/failure").text
    assert r"| absent | not_run | 0 | no \| widget |" in (tmp_path / "summary.md").read_text()
    assert json.loads((tmp_path / "environment.json").read_text())["offline"] is True


@pytest.mark.parametrize(("others", "status"), [('Gate("good", "true")', 0), ("", 1)])
def test_a_run_with_a_gate_left_out_is_not_called_passed(tmp_path, others, status):
    assert run(tmp_path, f'[Gate("absent", "true", needs=(lambda: "no",)), {others}]')[1] == status
    assert results(tmp_path)[0] == "incomplete"


@pytest.mark.parametrize(
    ("rest", "reason"), [("", None), ("sleep 600", "it did not finish in 0.6 seconds")]
)
def test_no_descendant_outlives_its_gate(tmp_path, rest, reason):
    run(tmp_path, f'[Gate("spawns", "{DAEMON}; {rest}", {0.01 if rest else 1})]')
    assert results(tmp_path)[1][0][2] == reason
    assert not is_daemon_alive(tmp_path)


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_everything_and_keeps_the_evidence(tmp_path, interrupt):
    runner = start(
        tmp_path, f'[Gate("slow", "{DAEMON}; touch ready; sleep 600"), Gate("next", "true")]'
    )
    while not (tmp_path / "ready").exists():
        assert runner.poll() is None
        time.sleep(0.01)
    runner.send_signal(interrupt)
    runner.communicate(timeout=60)
    assert runner.returncode == 130 and not is_daemon_alive(tmp_path)
    status, gates = results(tmp_path)
    assert (status, [gate[1] for gate in gates]) == ("interrupted", ["not_run"] * 2)


def test_secrets_reach_no_evidence(tmp_path):
    script = f"echo $HF_TOKEN {TOKEN} https://user:hunter2@example.invalid/x; false"
    printed, _ = run(tmp_path, f'[Gate("leaks", "{script}")]', HF_TOKEN="hf_0123456789")
    everything = printed + "".join(file.read_text() for file in tmp_path.rglob("*.*"))
    assert "[redacted] kvdock1:[redacted] https://[redacted]@example.invalid/x" in printed
    assert not any(secret in everything for secret in ("hf_0123456789", "ab" * 32, "hunter2"))


def test_no_test_sees_an_object_store_even_if_cargo_injects_one(tmp_path):
    files = {
        "Cargo.toml": '[package]\nname = "probe"\nedition = "2021"\n[workspace]\n',
        ".cargo/config.toml": '[env]\nAWS_ENDPOINT_URL = "injected"\nKEPT = "kept"\n',
        "src/lib.rs": '#[test] fn shows() { for v in std::env::vars() { println!("{v:?}"); } }',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    gates = '[Gate("env", "env; cargo test --target-dir target --lib -- --nocapture")]'
    assert run(tmp_path, gates, KVDOCK_S3_ENDPOINT="inherited")[1] == 0
    log = (tmp_path / "logs/env.log").read_text()
    assert '("KEPT", "kept")' in log and "injected" not in log and "inherited" not in log


def regress(*arguments, cwd):
    return subprocess.run(
        [SCRIPTS / "regress", "--offline", *arguments], cwd=cwd, capture_output=True, text=True
    )


def run_as_ci(folder, gates, *arguments):
    """Through the command line, with `gates` in place of the `cpu` profile's."""
    code = f"""
import sys
from regress.__main__ import PROFILES, main
from regress.gate import Gate, Profile
PROFILES["cpu"] = Profile({gates})
sys.exit(main())
"""
    command = [sys.executable, "-c", code, "--profile", "cpu", "--output", str(folder), *arguments]
    environment = {**os.environ, "PYTHONPATH": str(SCRIPTS / "lib")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode


@pytest.mark.parametrize(
    ("arguments", "status", "overall", "absent", "dependent"),
    [
        ("", 0, "incomplete", "not_run", "not_run"),
        ("--strict", 1, "failed", "failed", "not_run"),
        ("--strict --excuse absent", 1, "failed", "not_run", "failed"),
        ("--strict --excuse absent --excuse dependent", 0, "incomplete", "not_run", "not_run"),
        ("--strict --only good", 0, "incomplete", "not_run", "not_run"),
        ("--strict --only good --only absent", 1, "failed", "failed", "not_run"),
    ],
)
def test_a_strict_run_fails_for_a_gate_that_should_have_run(
    tmp_path, arguments, status, overall, absent, dependent
):
    gates = """[
        Gate("good", "true"),
        Gate("absent", "true", needs=(lambda: "no widget",)),
        Gate("dependent", "true", after="absent"),
    ]"""
    assert run_as_ci(tmp_path, gates, *arguments.split()) == status
    found, reported = results(tmp_path)
    assert (found, [gate[1] for gate in reported]) == (overall, ["passed", absent, dependent])
    assert arguments.endswith("--only good") or "no widget" in reported[1][2]


def test_ci_is_strict():
    for file in (".ci/run", ".github/workflows/regress.yml"):
        assert " --strict " in (SCRIPTS.parent / file).read_text(), file


def test_a_used_output_folder_is_refused(tmp_path):
    (tmp_path / "earlier").write_text("kept")
    ran = regress("--profile", "cpu", "--output", ".", cwd=tmp_path)
    assert ran.returncode == 2 and "has been used" in ran.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("profile", "missing"), [("bf3", "BlueField-3"), ("rdma", "RDMA"), ("gpu", "GPU")]
)
def test_a_profile_without_its_hardware_is_refused(tmp_path, profile, missing):
    sys.path.insert(0, str(SCRIPTS / "lib"))
    from regress.profiles import PROFILES

    if not any(need() for need in PROFILES[profile].hardware):
        pytest.skip(f"this machine has the hardware for {profile}")
    ran = regress("--profile", profile, "--output", "out", cwd=tmp_path)
    assert ran.returncode == 2 and missing in ran.stdout
    status, gates = results(tmp_path / "out")
    assert status == "refused" and {gate[1] for gate in gates} == {"not_run"}
