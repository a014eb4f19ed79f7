"""`evenhand deliver`: the live lists into the delivery target and MLflow, with no training."""

from typing import Annotated

import typer

from evenhand.cli.console import ConfigArgument, SetOption, output
from evenhand.cli.operator import ReasonOption, shell_user
from evenhand.config.load import load_pipeline


def deliver(
    config: ConfigArgument,
    reason: ReasonOption = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Take champion and the target from another home.")
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Bring the delivery target and MLflow in line with the live lists, with no training."""
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.publish.live import deliver_again
    from evenhand.store.actions import clean_reason

    delivery = deliver_again(pipeline, shell_user(), clean_reason(reason), take_over)
    output.print(delivery.sentence)
