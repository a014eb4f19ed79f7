"""Says what became of a run's lists. The words are stored, so they tell only of the past."""

import datetime as dt

from evenhand.pipeline import trials
from evenhand.pipeline.run import Run
from evenhand.publish.stored_config import describe_changes
from evenhand.publish.versions import Version, VersionStore
from evenhand.store.actions import format_utc


def describe_outcome(run: Run, version: Version, state: str) -> str:
    """What became of the version, in words. `state` is its entry in `VersionStore.states`."""
    date, manifest, stayed = version.date, version.manifest, what_was_live(VersionStore(run.root))
    match state:
        case "live" if manifest.force:
            return version.actions()[0].sentence
        case "live":
            return f"{date} went live at {format_utc(manifest.written)}."
        case "published" | "replaced":
            forced = f"{version.actions()[0].sentence} " if manifest.force else ""
            fate = (
                "published as an earlier date"
                if state == "published"
                else "overtaken by a later run"
            )
            return f"{forced}{date} was {fate}. {stayed}"
        case "trial":
            return (
                f"This was a trial of {date}{_why(run)}. {_how_to_publish(run, version)} {stayed}"
            )
    reasons = " ".join(manifest.gate.reasons) or "It was rolled back meanwhile."
    return f"The gate refused {date}. {reasons} {stayed}"


def what_was_live(store: VersionStore) -> str:
    live, now = store.live(), format_utc(dt.datetime.now(dt.UTC))
    return f"As of {now}, {f'{live.date} stayed live' if live else 'nothing was live'}."


def _why(run: Run) -> str:
    if not (tried := trials.trial_settings(run)):
        return ""
    source = "another pipeline file" if trials.is_from_another_file(run) else "--set"
    return f", since {source} makes it differ from the live lists ({describe_changes(tried)})"


def _how_to_publish(run: Run, version: Version) -> str:
    if not version.manifest.gate.passed:
        return f"The gate would refuse these lists. {' '.join(version.manifest.gate.reasons)}"
    advice = ": to publish them, run it again with --publish" if run.publish else ""
    return f"The gate would pass these lists{advice}."
