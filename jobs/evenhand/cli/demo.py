"""`evenhand demo`: the whole pipeline on a synthetic log."""

from typing import Annotated

import typer

from evenhand.cli.run import check_writable, run
from evenhand.config.load import load_pipeline


def demo(
    places: Annotated[bool, typer.Option("--places", help="Use check-ins, not a shop.")] = False,
) -> None:
    """Make a seeded synthetic log and run the whole pipeline on it."""
    from evenhand.dataset.synthetic import write_shop
    from evenhand.home import local_home, pipeline_folder
    from evenhand.logs.synthetic_places import write_checkins
    from evenhand.publish.versions import VersionStore

    # No pipeline's name starts with an underscore, so this folder is never a pipeline's.
    folder = local_home() / "_samples" / ("places" if places else "shop")
    check_writable(folder)
    config = write_checkins(folder) if places else write_shop(folder)
    # With its date named, a second demo is not taken for a feed that has stopped.
    live = VersionStore(pipeline_folder(load_pipeline(config))).live()
    run(config, date=str(live.date) if live else None)
