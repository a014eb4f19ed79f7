"""Says what became of a run's lists, and what is live."""

from evenhand.publishing import intent
from evenhand.runs.run import Run
from evenhand.store.settings import in_brief
from evenhand.store.versions import Store, Version


def verdict(run: Run, version: Version, state: str) -> str:
    """What became of the version, in words. `state` is its entry in `Store.states`."""
    date, stays = version.date, what_stays(Store(run.root))
    match state:
        case "live":
            return f"{date} is live."
        case "published":
            return f"{date} is published as an earlier date. {stays}"
        case "replaced":
            return f"A later run of {date} has overtaken this one. {stays}"
        case "trial":
            return f"This is a trial of {date}{_why(run)}. {stays} {_how_to_publish(run, version)}"
    reasons = " ".join(version.manifest.gate.reasons) or "It was rolled back meanwhile."
    return f"The gate refused {date}. {reasons} {stays}"


def what_stays(store: Store) -> str:
    live = store.live()
    return f"{live.date} stays live." if live else "Nothing is live."


def _why(run: Run) -> str:
    if not (tried := intent.experiment(run)):
        return ""
    source = "another pipeline file" if intent.is_from_another_file(run) else "--set"
    return f", since {source} makes it differ from the live lists ({in_brief(tried)})"


def _how_to_publish(run: Run, version: Version) -> str:
    if not version.manifest.gate.passed:
        return "The gate would refuse these lists."
    advice = ": to publish them, run it again with --publish" if run.publish else ""
    return f"The gate would pass these lists{advice}."
