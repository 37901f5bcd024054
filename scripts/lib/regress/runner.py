"""Runs a profile's gates in order."""

import os
import signal
import time
from pathlib import Path

from . import evidence, processes, secrecy
from .gate import TARGET, Gate, Profile, Result

_INSTALL_MINUTES = 30
_WRAPPER = "KVDOCK_TEST_WRAPPER"


class Runner:
    def __init__(
        self, output: Path, is_offline: bool, required: frozenset[str] = frozenset()
    ) -> None:
        """A gate that is `required` fails if it cannot run."""
        self._output, self._is_offline, self._required = output, is_offline, required
        self._redact = secrecy.redactor(os.environ)
        self._results: dict[str, Result] = {}
        self._environment = secrecy.without_live_settings(os.environ)
        self._environment.pop("PYTHONPATH", None)
        self._environment |= {
            "OUTPUT": str(output),
            "TARGET": TARGET,
        }
        self._environment |= _cargo_runners()
        if is_offline:
            self._environment |= {
                "CARGO_NET_OFFLINE": "true",
                "HF_HUB_OFFLINE": "1",
                "PIP_NO_INDEX": "1",
            }

    def run(self, name: str, profile: Profile) -> int:
        """Gives the exit status, as `--help` describes it."""
        (self._output / "logs").mkdir()
        evidence.write_environment(self._output, self._is_offline)
        gates = profile.gates
        if profile.tools and not self._is_offline:
            install = f"scripts/lib/install.sh {' '.join(profile.tools)}"
            gates = [Gate("install-tools", install, _INSTALL_MINUTES), *gates]
        # A shell starts a background job with SIGINT ignored.
        for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(interrupt, signal.default_int_handler)
        ending: tuple[str, str, int] | None = None
        try:
            if missing := [reason for need in profile.hardware if (reason := need())]:
                ending = ("refused", " and ".join(missing), 2)
            else:
                for gate in gates:
                    self._report(self._run_gate(gate))
        except KeyboardInterrupt:
            ending = ("interrupted", "the run was interrupted", 130)
        reason = ending and ending[1]
        results = [
            self._results.get(gate.name, Result(gate.name, "not_run", reason)) for gate in gates
        ]
        status = ending[0] if ending else evidence.overall(results)
        evidence.write_results(self._output, name, status, results)
        because = f", because {reason}" if reason else ""
        print(f"{name}: {status}{because}. The evidence is in {self._output}")
        has_run = any(result.status == "passed" for result in results[-len(profile.gates) :])
        return ending[2] if ending else int(status == "failed" or not has_run)

    def _run_gate(self, gate: Gate) -> Result:
        if gate.after and (earlier := self._results[gate.after].status) != "passed":
            why = f"{gate.after} did not pass"
            # One failure is reported once, and not again for each gate that it holds up.
            if earlier == "failed" or gate.after in self._required:
                return Result(gate.name, "not_run", why)
            return self._leave_out(gate, why)
        for need in gate.needs:
            if reason := need():
                return self._leave_out(gate, reason)
        log, started = f"logs/{gate.name}.log", time.monotonic()
        with (self._output / log).open("w", buffering=1) as file:
            failure = processes.run(
                gate.script,
                self._environment,
                gate.minutes * 60,
                lambda line: file.write(self._redact(line)),
            )
        seconds = round(time.monotonic() - started, 1)
        return Result(gate.name, "failed" if failure else "passed", failure, seconds, log)

    def _leave_out(self, gate: Gate, reason: str) -> Result:
        if gate.name not in self._required:
            return Result(gate.name, "not_run", reason)
        remedy = f"mend that or, if this machine cannot, pass --excuse {gate.name}"
        return Result(gate.name, "failed", f"it should have run, but {reason}; {remedy}")

    def _report(self, result: Result) -> None:
        self._results[result.name] = result
        reason = f": {result.reason}" if result.reason else ""
        print(f"{result.status:<8}{result.seconds:>7.1f} s  {result.name}{reason}", flush=True)
        if result.status == "failed":
            print(evidence.tail(self._output, result), flush=True)
        elif result.log:
            # A gate that passes can still have left tests out.
            lines = (self._output / result.log).read_text().splitlines()
            print(
                *(f"{'':19}{line}\n" for line in lines if line.startswith("SKIPPED")),
                sep="",
                end="",
            )


def _cargo_runners() -> dict[str, str]:
    """Has Cargo start every test through `secrecy`, ahead of any runner that is set already."""
    # Cargo splits the value at spaces, so the path travels in a variable of its own.
    path = f"__import__('os').environ['{_WRAPPER}']"
    wrapper = f"python3 -c __import__('runpy').run_path({path},run_name='__main__')"
    targets = (
        f"{cpu}_UNKNOWN_LINUX_{libc}" for cpu in ("X86_64", "AARCH64") for libc in ("GNU", "MUSL")
    )
    names = (f"CARGO_TARGET_{target}_RUNNER" for target in targets)
    runners = {name: f"{wrapper} {os.environ.get(name, '')}".strip() for name in names}
    return {**runners, _WRAPPER: str(Path(secrecy.__file__).resolve())}
