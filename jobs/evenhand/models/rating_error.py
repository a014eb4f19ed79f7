from evenhand.models.solvers.factorisation import rating_error  # noqa: F401
