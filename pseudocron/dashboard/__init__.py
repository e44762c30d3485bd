"""The pages under /_pseudocron/. An app imports this for `DashboardUser`, so it does not load Flask."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class DashboardUser:
    """What a `dashboard_auth` function may return for a person who is signed in to the app."""

    name: str
    """The name under which their decisions on jobs are recorded."""
    _: KW_ONLY
    allowed: bool
    """Whether they may make this request. Only True or 1 lets them in."""

    def __bool__(self) -> bool:
        # Not any truthy value, since `allowed=user.is_admin` may be a method that was never called.
        return self.allowed == 1
