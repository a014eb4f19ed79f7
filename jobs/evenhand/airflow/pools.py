"""The pools through which `evenhand up` limits how many tasks run at once.

Airflow's own limit, `parallelism`, would not do. Its local executor takes every task that is ready
into a queue, first come, first served, so a night would wait behind a trial. A pool makes the tasks
wait in the scheduler, which heeds their priority.
"""

from typing import Any

OPERATIONS = "evenhand_operations"


def pools(tasks: int) -> dict[str, dict[str, Any]]:
    """The pools, as `airflow pools import` reads them."""
    return {
        "default_pool": {"slots": tasks, "description": "Set by `evenhand up --tasks`"},
        OPERATIONS: {"slots": 1, "description": "Rollbacks and deliveries, which wait for no run"},
    }


def task_policy(task: Any) -> None:
    """Airflow's cluster policy, which it applies to each task of each DAG that it parses."""
    if task.task_type in ("RollbackOperator", "DeliverOperator"):
        task.pool = OPERATIONS
