"""The timetables, which decide which days run and when, and what their runs are called.

Airflow stores these classes' import paths with each DAG, so they cannot be renamed or moved.
"""

import datetime as dt
import secrets
from typing import Any

import pendulum
from airflow.timetables.base import DagRunInfo, DataInterval, TimeRestriction, Timetable
from croniter import croniter

from evenhand.airflow.forms import day_of

DAY, HOUR, SECOND = dt.timedelta(days=1), dt.timedelta(hours=1), dt.timedelta(seconds=1)


class DayBefore(Timetable):
    """Whenever `cron` fires, runs the day before, with that day's midnight as the logical date.

    Airflow's cron timetables date a run by a time at which the cron fires. A weekly run would
    then read week-old events, and a backfill up to midnight would lose its last day.

    The start date is kept here because a DAG's own also binds its tasks, so that a manual run of
    an earlier day succeeds without running any.
    """

    def __init__(self, cron: str | None, timezone: str, start_date: dt.date | None = None) -> None:
        self.cron, self.timezone, self.start_date = cron, timezone, start_date
        self.description = f"Runs the day before ({timezone})" if cron else "Only when asked"

    @property
    def summary(self) -> str:
        return self.cron or "None"

    def serialize(self) -> dict[str, Any]:
        start_date = self.start_date and self.start_date.isoformat()
        return {"cron": self.cron, "timezone": self.timezone, "start_date": start_date}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> "DayBefore":
        start_date = data["start_date"] and dt.date.fromisoformat(data["start_date"])
        return cls(data["cron"], data["timezone"], start_date)

    def generate_run_id(
        self, *, run_type: Any, run_after: Any, data_interval: DataInterval | None, **extra: Any
    ) -> str:
        """Names a run for its day. A day may be triggered many times, so those get a suffix."""
        start = data_interval.start if data_interval else None
        day = day_of(start, run_after, pendulum.timezone(self.timezone))
        suffix = "" if run_type == "scheduled" else f"_{secrets.token_hex(3)}"
        return str(run_type.generate_run_id(suffix=f"{day}{suffix}"))

    def infer_manual_data_interval(self, *, run_after: pendulum.DateTime) -> DataInterval:
        """Returns the day of a manual run, whose logical date is `run_after`."""
        day = self._wall_clock(run_after).date()
        interval = self._whole_day(day)
        # The scheduler would skip a night whose logical date is taken. The form shows this error.
        if self.cron and run_after == interval.start and interval.end > pendulum.now():
            raise ValueError(
                f"{day} is not over, and its 00:00 in {self.timezone} is kept for the night's "
                "scheduled run. Choose another time of that day."
            )
        return interval

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        is_backfill, last = False, dt.date.max
        if restriction.catchup and restriction.earliest and restriction.latest:
            is_backfill = True
            first, last = self._backfill_days(restriction.earliest, restriction.latest)
        elif self.cron:
            last_fired = croniter(self.cron, self._wall_clock(pendulum.now())).get_prev(dt.datetime)
            first = max(last_fired.date() - DAY, self.start_date or dt.date.min)
        else:
            return None
        if last_automated_data_interval:
            first = max(first, self._wall_clock(last_automated_data_interval.start).date() + DAY)
        end_of_first = dt.datetime.combine(first, dt.time(23, 59, 59))
        fires = croniter(self.cron or "@daily", end_of_first).get_next(dt.datetime)
        day = fires.date() - DAY
        if day > last:
            return None
        if is_backfill:
            return self._backfill_run(day)
        return DagRunInfo(run_after=self._in_utc(fires), data_interval=self._whole_day(day))

    def _backfill_run(self, day: dt.date) -> DagRunInfo:
        """Returns a day's run. Airflow names it for `run_after`, so that lies on the day."""
        interval = self._whole_day(day)
        return DagRunInfo((interval.end - SECOND).in_timezone(self.timezone), interval)

    def _backfill_days(self, start: dt.datetime, end: dt.datetime) -> tuple[dt.date, dt.date]:
        """Returns the first and last day of a backfill.

        Airflow's form sends the dates that were picked as whole days in the browser's zone, from
        00:00 to 23:59:59. Any other bounds stand for the days on which they fall.
        """
        first, last = self._wall_clock(start).date(), self._wall_clock(end).date()
        span = dt.timedelta(seconds=end.timestamp() - start.timestamp()) + SECOND
        days = round(span / DAY)
        # The browser's clocks may change on one of those days.
        if end.second != 59 or not days or abs(span - days * DAY) > HOUR + SECOND:
            return first, last
        if start != self._whole_day(first).start:
            # Adding 14 hours to any browser's midnight lands on the picked date in UTC.
            first = (start.astimezone(dt.UTC) + 14 * HOUR - SECOND).date()
        return first, first + (days - 1) * DAY

    def _whole_day(self, day: dt.date) -> DataInterval:
        midnight = dt.datetime.combine(day, dt.time())
        return DataInterval(self._in_utc(midnight), self._in_utc(midnight + DAY))

    def _wall_clock(self, instant: dt.datetime) -> dt.datetime:
        """Returns the time in the pipeline's zone, as a naive datetime."""
        local = instant.astimezone(pendulum.timezone(self.timezone))
        return dt.datetime(*local.timetuple()[:6])

    def _in_utc(self, clock: dt.datetime) -> pendulum.DateTime:
        return pendulum.datetime(*clock.timetuple()[:5], tz=self.timezone).in_timezone("UTC")


class TrialDays(DayBefore):
    """Lets any day be backfilled any number of times, each time as a new run.

    Airflow redoes a run that has the same logical date, with its old parameters. So a trial is
    dated on its day at the time at which it was asked for, to the microsecond.
    """

    def _backfill_run(self, day: dt.date) -> DagRunInfo:
        interval = self._whole_day(day)
        now = pendulum.now().in_timezone(self.timezone)
        # A day on which clocks go forward has only 23 hours.
        since_midnight = (now.timestamp() - now.start_of("day").timestamp()) % (23 * 3_600)
        start = interval.start.add(microseconds=round(since_midnight * 1e6))
        return DagRunInfo(start.in_timezone(self.timezone), DataInterval(start, interval.end))
