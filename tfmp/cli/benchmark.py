"""Time each precision, or each number of GPUs, on the same batches."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tfmp.cli.options import (
    PRECISIONS,
    add_config_flags,
    add_device_flags,
    add_json_flag,
    config_from,
    positive,
)
from tfmp.errors import InputError
from tfmp.logs import format_gib, log

Column = tuple[str, str, Callable[[Any], str]]

_COLUMNS: list[Column] = [
    ("precision", "precision", str),
    ("num_gpus", "replicas", str),
    ("batch_tokens", "micro-batch", "{:,}".format),
    ("steps_per_s", "steps/s", "{:.2f}".format),
    ("tokens_per_s", "tokens/s", "{:,.0f}".format),
    ("spread", "spread", "{:.1%}".format),
    ("speedup_vs_fp32", "vs fp32", lambda ratio: f"{ratio:.2f}x" + (" slower" if ratio < 1 else "")),
    ("mfu", "MFU", "{:.1%}".format),
    ("peak_memory", "memory", format_gib),
    ("compile_seconds", "compile", "{:.0f} s".format),
    ("loss", "loss", "{:.4f}".format),
    ("loss_vs_fp32", "less fp32's", "{:+.4f}".format),
]
_SCALING_COLUMNS: list[Column] = [
    ("scaling_efficiency", "efficiency", "{:.0%}".format),
    ("all_reduce_share", "all-reduce", "{:.0%}".format),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_device_flags(parser)
    parser.add_argument(
        "--precisions",
        type=_precisions,
        metavar="A,B",
        help="default: fp32, tf32, fp16, bf16 and fp8, where the device has them",
    )
    parser.add_argument(
        "--scaling", action="store_true", help="run on 1, 2, 4 ... up to --num_gpus, or all visible GPUs"
    )
    parser.add_argument(
        "--steps", type=positive, metavar="N", help="steps in each timed window; default: 2 s worth, and at least 10"
    )
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="timed windows (default 3)")
    add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    config = config_from(options)

    from tfmp.benchmarks.precisions import arms_of, recommend, run_benchmark, tuned_alike
    from tfmp.benchmarks.workload import workload_without_downloads
    from tfmp.engines.choosing import choose_runtime, visible_capabilities
    from tfmp.engines.runtime import ENGINE_NAMES
    from tfmp.hardware.cards import survey_cards
    from tfmp.hardware.peaks import accelerated_precisions
    from tfmp.processes.side_by_side import SideBySide

    survey = survey_cards()
    capabilities = [] if config.device == "cpu" else visible_capabilities(survey)
    if options.scaling and "num_gpus" not in config.model_fields_set:
        config = config.model_copy(update={"num_gpus": len(capabilities) or 1})
    if options.scaling and config.num_gpus == 1:
        raise InputError("--scaling needs several GPUs. With none, try --device cpu --num_gpus 2.")
    offered = {"fp32", "fp16", *(accelerated_precisions(min(capabilities)) if capabilities else ["bf16"])}
    precisions = options.precisions or [name for name in PRECISIONS if name in offered]
    for precision in precisions:  # refuses what the device lacks, before anything is timed
        runtime, _ = choose_runtime(config.model_copy(update={"precision": precision, "tf32": None}), False, survey)

    workload, text = workload_without_downloads(config, runtime)
    with SideBySide(runtime, survey) as processes:
        arms = tuned_alike(arms_of(workload, precisions, processes, bool(options.precisions)), processes)
        results = run_benchmark(arms, options.scaling, options.steps, options.repeats, processes)
    advice = recommend(results, config.optimizer.learning_rate)
    rows = [asdict(result) for result in results]
    device = survey.cards[0].name if runtime.device == "gpu" and survey.cards else runtime.device.upper()
    if options.json:
        log.info(f"Timed on {text}")
        summary = {"backend": runtime.backend, "device": device, "data": text}
        print(json.dumps(summary | {"results": rows, "recommendation": advice}, indent=1))
    else:
        method = f"{options.repeats} windows of {results[0].window_steps} steps, on {text}"
        print(f"{ENGINE_NAMES[runtime.backend]} on {device}, {method}")
        _print_table(rows, _COLUMNS + (_SCALING_COLUMNS if options.scaling else []))
        print(advice)


def _print_table(rows: list[dict[str, Any]], columns: list[Column]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for _, title, _ in columns:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*("-" if row[key] is None else show(row[key]) for key, _, show in columns))
    Console(width=200).print(table)


def _precisions(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if unknown := [name for name in names if name not in PRECISIONS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PRECISIONS)}")
    return names
