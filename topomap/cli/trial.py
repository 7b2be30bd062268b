r"""Run a command unpinned and pinned in turn, and say whether pinning helps.

COMMAND starts your job, and must use `topomap run` or pin(). It must be safe to
repeat. Each way of running it, such as pinned or unpinned, is called an arm.

examples:
  topomap trial -- topomap run --per-gpu -- ./simulate
  topomap trial --metric 'tokens/s: ([\d.]+)' -- topomap run -- ./train
  topomap trial --try=--no-smt -- topomap run --follow -- python train.py
  topomap trial --try OMP_NUM_THREADS=4 -- topomap run --per-gpu -- ./solver
"""

import argparse
import signal

from topomap.cli.common import count, finish
from topomap.cli.parser import Parser, complain
from topomap.trials.trial import RunFailed, Trial, trial
from topomap.trials.verdict import Arm
from topomap.views.text import table, wrap


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap trial [OPTIONS] -- COMMAND..."
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add(
        "--rounds", metavar="N", type=count, default=6, help="how often to run each arm (default 6)"
    )
    add(
        "--metric",
        metavar="REGEX",
        help="compare the number that REGEX last matches in the output, instead of the wall time",
    )
    parser.flag("--lower-is-better", "a lower --metric is better, as for a time")
    text = (
        "add an arm: pinned with more options (--try=--no-smt), or unpinned with a variable set "
        "(--try NAME=VALUE)"
    )
    add("--try", dest="tries", metavar="ARM", action="append", default=[], help=text)
    parser.flag("--json", "print one JSON object")


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    # A scheduler's TERM ends it as Ctrl-C does. So does a hang-up, except under nohup.
    ending = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in ending}
    try:
        result = trial(
            command,
            rounds=args.rounds,
            metric=args.metric,
            lower_is_better=args.lower_is_better,
            tries=args.tries,
            progress=complain,
        )
    except RunFailed as error:
        for line in str(error).split("\n"):
            complain(line)
        return 2
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    finish(_document(result) if args.json else _text(result, args.metric), result.warnings)
    return 130 if result.interrupted else 0


def _document(result: Trial) -> dict[str, object]:
    arms = [arm._asdict() | {"cpus": list(map(str, arm.cpus))} for arm in result.arms]
    return {"arms": arms, "conclusion": result.conclusion, "interrupted": result.interrupted}


def _text(result: Trial, metric: str | None) -> str:
    if not result.arms[0].values:
        return result.conclusion
    header = ("ARM", "CPUS", "THREADS", "MEDIAN", "SPEED-UP", "95% INTERVAL", "VERDICT")
    rows = [_row(arm, "" if metric else " s") for arm in result.arms]
    conclusion = result.conclusion
    if result.interrupted:
        conclusion = f"Interrupted after {len(result.arms[0].values)} round(s). {conclusion}"
    return f"{table(header, rows)}\n\n{wrap(conclusion)}"


def _row(arm: Arm, unit: str) -> list[str]:
    cpus = " ".join(map(str, arm.cpus[:4]))
    if len(arm.cpus) > 4:
        cpus += " ..."
    return [
        arm.name,
        cpus or "?",
        ",".join(map(str, arm.threads)) or "?",
        f"{arm.median:.4g}{unit}" if arm.median and arm.median < 1e4 else f"{arm.median:.0f}{unit}",
        f"{arm.speedup:.2f}" if arm.speedup else "",
        f"{arm.low:.2f} to {arm.high:.2f}" if arm.low is not None else "",
        arm.verdict or "",
    ]
