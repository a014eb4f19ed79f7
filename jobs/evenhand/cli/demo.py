"""`evenhand demo`: the whole pipeline on a synthetic log."""

from typing import Annotated

import typer

from evenhand.cli.run import check_writable, run


def demo(
    places: Annotated[bool, typer.Option("--places", help="Use check-ins, not a shop.")] = False,
) -> None:
    """Make a seeded synthetic log and run the whole pipeline on it."""
    from evenhand.data.synthetic import write_shop
    from evenhand.data.synthetic_places import write_checkins
    from evenhand.home import local_home

    # No pipeline's name starts with an underscore, so this folder is never a pipeline's.
    folder = local_home() / "_samples" / ("places" if places else "shop")
    check_writable(folder)
    run(write_checkins(folder) if places else write_shop(folder))
