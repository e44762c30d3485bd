"""The pages under /_pseudocron/. An app imports this for `DashboardUser`, so it does not load Flask."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class DashboardUser:
    """A person who is signed in to the app. Their decisions on jobs are recorded under `name`.

    A `dashboard_auth` function may return one.
    """

    name: str
    _: KW_ONLY
    allowed: bool  # whether they may make this request

    def __bool__(self) -> bool:
        # Only True or 1, as for the function itself: an uncalled method is truthy too.
        return self.allowed == 1
