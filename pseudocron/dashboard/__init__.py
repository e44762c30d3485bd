"""The pages under /_pseudocron/. An app imports this for `DashboardUser`, so it does not load Flask."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class DashboardUser:
    """What a `dashboard_auth` function may return for a person who is signed in to the app."""

    name: str
    """The name under which their decisions on jobs are recorded."""
    _: KW_ONLY
    allowed: bool
    """Whether they may make this request. Only True or 1 lets them in."""
    read_only: bool = False
    """Whether they may only view. They are shown no controls, and any change is refused."""
    back_url: str | None = None
    """The page of the app that the header links to."""
    back_label: str = "Back to the app"
    """The text of that link."""
    sign_out: Callable[[], object] | None = None
    """Ends their session in the app, such as Flask-Login's `logout_user`. It adds a "Sign out" button."""

    def __bool__(self) -> bool:
        # Not any truthy value, since `allowed=user.is_admin` may be a method that was never called.
        return self.allowed == 1
