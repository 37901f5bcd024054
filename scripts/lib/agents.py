"""Plays multi-turn agent conversations against OpenAI-compatible servers, with NVIDIA's AIPerf.

Each turn sends the whole conversation with a new tool result, as soon as the last reply has ended.
In each round every server gets the same conversations, which no earlier round or run has sent.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple


class Figure(NamedTuple):
    title: str
    # Where AIPerf reports it, and in which unit.
    metric: str
    statistic: str
    unit: str


FIGURES = {
    "ttft_p50_ms": Figure("time to first token, p50 (ms)", "time_to_first_token", "p50", "ms"),
    "ttft_p99_ms": Figure("time to first token, p99 (ms)", "time_to_first_token", "p99", "ms"),
    "output_tokens_per_s": Figure(
        "output tokens a second", "output_token_throughput", "avg", "tokens/sec"
    ),
    "turns_per_s": Figure("turns a second", "request_throughput", "avg", "requests/sec"),
}
# Each has its default, AIPerf's flag for it, and its meaning.
SIZES = {
    "conversations": (32, "--conversation-num", "in each round"),
    "concurrency": (16, "--concurrency", "conversations that run at once"),
    "turns": (12, "--conversation-turn-mean", "in each conversation"),
    "system-tokens": (4000, "--shared-system-prompt-length", "that all conversations start with"),
    "context-tokens": (16000, "--user-context-prompt-length", "that each one then has of its own"),
    "turn-tokens": (600, "--isl", "that each turn adds"),
    "reply-tokens": (150, "--osl", "in each reply"),
}
# By server and by figure, the value of each round.
Results = dict[str, dict[str, list[float]]]


class AgentsError(Exception):
    """A round gave no figures that could be trusted."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number, above zero")
    return int(text)


def server(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("give NAME=URL, such as kvdock=http://127.0.0.1:8000")
    return name, url


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/agents", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("servers", nargs="+", type=server, metavar="NAME=URL", help="the first is the baseline")
    add("--model", required=True, help="as the servers name it")
    add("--tokenizer", help="a hub name or a folder, by default the model's name")
    for name, (default, _, meaning) in SIZES.items():
        add(f"--{name}", type=positive, default=default, metavar="N", help=f"{meaning} ({default})")
    add("--rounds", type=positive, default=3, metavar="N", help="for each server, in turn (3)")
    add("--allow-eos", action="store_true", help="for a server that refuses the field ignore_eos")
    add("--aiperf", action="append", default=[], metavar="FLAG", help="as --aiperf=--api-key=KEY")
    add("--chart", type=Path, metavar="FILE.svg", help="where to draw the figures")
    add("--json", action="store_true", help="print each round's figures as JSON")
    arguments = parser.parse_args()
    arguments.tokenizer = arguments.tokenizer or arguments.model
    if len(dict(arguments.servers)) < len(arguments.servers):
        parser.error("two servers have one name; give each its own")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"there is no folder {arguments.chart.parent} for the chart")
    return arguments


def play(arguments: argparse.Namespace, url: str, seed: int) -> dict[str, float]:
    command = [str(Path(sys.executable).with_name("aiperf")), "profile", f"--url={url}"]
    command += [
        f"--model={arguments.model}",
        f"--tokenizer={arguments.tokenizer}",
    ]
    command += ["--endpoint-type=chat", "--streaming", "--use-server-token-count", "--ui=none"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", f"--random-seed={seed}"]
    command += [f"--num-dataset-entries={arguments.conversations}", "--extra-inputs=temperature:0"]
    command += [] if arguments.allow_eos else ["--extra-inputs=ignore_eos:true"]
    for name, (_, flag, _) in SIZES.items():
        command.append(f"{flag}={getattr(arguments, name.replace('-', '_'))}")
    with tempfile.TemporaryDirectory() as folder:
        command += [f"--artifact-dir={folder}", *arguments.aiperf]
        ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        export = Path(folder, "profile_export_aiperf.json")
        if ran.returncode or not export.exists():
            raise AgentsError(f"AIPerf failed on {url}, and ended with:\n{ran.stdout[-3000:]}")
        return figures_of(json.loads(export.read_text()), arguments.conversations * arguments.turns)


def figures_of(export: dict[str, Any], turns: int) -> dict[str, float]:
    """A server that drops its longest turns would otherwise look the fastest."""
    answered = (export.get("request_count") or {}).get("avg", 0)
    if answered != turns:
        raise AgentsError(
            f"the server answered {answered:g} of {turns} turns; check that the longest fits its "
            f"context. Its errors: {json.dumps(export.get('error_summary'))[:2000]}"
        )
    for figure in FIGURES.values():
        if (export.get(figure.metric) or {}).get("unit") != figure.unit:
            raise AgentsError(
                f"AIPerf gave no {figure.metric} in {figure.unit}; the server must stream its "
                "replies, and report their usage"
            )
    return {name: export[one.metric][one.statistic] for name, one in FIGURES.items()}


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    return f"{shown(statistics.median(values))} ({shown(min(values))} to {shown(max(values))})"


def table(results: Results) -> str:
    lines, (baseline, *_) = [], results
    for name, figure in FIGURES.items():
        lines.append(figure.title)
        for system, own in results.items():
            ratios = [a / b for a, b in zip(own[name], results[baseline][name], strict=True)]
            beside = "" if system == baseline else f"{spread(ratios)} of {baseline}"
            lines.append(f"  {system:<20}{spread(own[name]):<30}{beside}".rstrip())
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    """A bar for each median, with the lowest and the highest round as a line."""
    import matplotlib.figure

    page = matplotlib.figure.Figure((9.6, 1.6 + 0.7 * len(results)), layout="constrained")
    for panel, (name, figure) in zip(page.subplots(2, 2).flat, FIGURES.items(), strict=True):
        rounds = [own[name] for own in results.values()]
        middles = [statistics.median(values) for values in rounds]
        below = [middle - min(values) for middle, values in zip(middles, rounds, strict=True)]
        above = [max(values) - middle for middle, values in zip(middles, rounds, strict=True)]
        colours = [f"C{number}" for number in range(len(results))]
        bars = panel.barh(list(results), middles, xerr=[below, above], color=colours)
        panel.bar_label(bars, [shown(middle) for middle in middles], padding=4)
        panel.set_title(f"{figure.title}, {'lower' if figure.unit == 'ms' else 'higher'} is better")
        panel.set_xticks([])
        panel.margins(x=0.15)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        page.savefig(
            path, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )


def main() -> None:
    arguments = parse()
    if Path(arguments.tokenizer).is_dir():
        # A folder needs no network, and offline AIPerf would take it for a hub's name.
        arguments.tokenizer = str(Path(arguments.tokenizer).resolve())
        for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            os.environ.pop(variable, None)
    results: Results = {name: {figure: [] for figure in FIGURES} for name, _ in arguments.servers}
    for number in range(arguments.rounds):
        seed, first = random.randrange(1 << 31), number % len(arguments.servers)
        for name, url in arguments.servers[first:] + arguments.servers[:first]:
            figures = play(arguments, url, seed)
            for figure, value in figures.items():
                results[name][figure].append(value)
            found = ", ".join(f"{figure} {shown(value)}" for figure, value in figures.items())
            print(f"round {number + 1} of {arguments.rounds}, {name}: {found}", file=sys.stderr)
    print(json.dumps(results) if arguments.json else table(results))
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    try:
        main()
    except (AgentsError, OSError) as error:
        sys.exit(f"agents: {error}")
