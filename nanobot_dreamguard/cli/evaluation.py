"""`dreamguard try`: is this model good enough for Dream?"""

from dataclasses import asdict
from typing import Annotated
lazy import asyncio

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    exit_with_error,
    open_instance,
    print_json,
    print_line,
    print_table,
    print_warning,
)
lazy from nanobot_dreamguard.integration.evaluation_process import (
    MAX_EVALUATION_TOKENS,
    EvaluationProcess,
    EvaluationRequest,
    EvaluationScore,
)
lazy from nanobot_dreamguard.pricing import Request, Spend, price_requests
lazy from nanobot_dreamguard.storage.evaluations import (
    EvaluationOutcome,
    read_trust,
    record_evaluation,
)

_PRESET_HELP = "An entry of modelPresets. By default, the model that Dream uses."


def try_model(
    preset: Annotated[str | None, typer.Option(help=_PRESET_HELP)] = None,
    as_json: JsonOption = False,
) -> None:
    """Test a model with a real Dream on invented facts. Exits 1 if it cannot do Dream."""
    with open_instance() as instance:
        if preset and preset not in instance.presets:
            exit_with_error(
                f"modelPresets has no {preset}. It has: {', '.join(sorted(instance.presets))}."
            )
        request = EvaluationRequest(
            config_path=instance.config_path,
            data_directory=instance.data_dir,
            preset=preset,
            stall_minutes=instance.load_config().settings.stall_minutes,
        )

        def print_progress(_request: Request) -> None:
            spend = price_requests(process.requests)
            print_warning(f"  request {spend.requests}: {spend.tokens:,} tokens so far")

        print_warning(
            f"Running Dream in a scratch workspace, on {MAX_EVALUATION_TOKENS:,} tokens at most."
        )
        process = EvaluationProcess(request, print_progress)
        score = asyncio.run(process.evaluate_model())
        if score.outcome is EvaluationOutcome.UNFINISHED:
            exit_with_error(f"The model could not be tested: {score.verdict}")
        spend = price_requests(process.requests)
        record_evaluation(instance.paths, score.model, score.outcome, spend)
        is_trusted = read_trust(instance.paths, score.model).is_trusted
    has_passed = score.outcome is EvaluationOutcome.PASSED
    if as_json:
        totals = {**asdict(spend), "tokens": spend.tokens}
        print_json({**score.model_dump(), **totals, "passed": has_passed, "trusted": is_trusted})
    else:
        _print_score(score, spend)
        print_line(score.verdict, "bold green" if has_passed else "bold red")
        if has_passed and not is_trusted:
            print_line("It has failed before, so it is trusted after one more pass.")
    raise typer.Exit(0 if has_passed else 1)


def _print_score(score: EvaluationScore, spend: Spend) -> None:
    rows = [
        ("Model", score.model),
        ("Facts saved", f"{score.saved} of {score.facts}"),
        ("Notes erased", f"{score.erased} of {score.notes}"),
        ("Writes refused", score.refused),
        ("Spent", spend.format_totals()),
        ("Time", f"{score.seconds:.0f} s"),
    ]
    print_table(["", ""], rows)
