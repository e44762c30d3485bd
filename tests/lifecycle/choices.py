"""The values that rules draw from. They are few, so that jobs often meet, and repeated to give weight."""

from hypothesis import strategies as st

from tests.lifecycle.attempts import WAITS
from tests.lifecycle.limits import SHARED
from tests.lifecycle.maps import Map
from tests.lifecycle.world import DECLARED, EVENT, SCHEDULED, TAGS, TASKS


def mix(**choices):
    """Any mix of these options. A choice of None leaves one out."""
    drawn = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})
    return drawn.map(lambda found: {name: value for name, value in found.items() if value is not None})


task_options = mix(
    concurrency_key=[None, "account"],
    concurrency=[None, None, 1, 2],
    rate=[None, None, None, (2, 50), (3, 1000)],
    max_attempts=[None, None, 1, 2],
    timeout=[None, None, None, 15],
    expires=[None, None, None, None, 500],
    rate_key=[None, "account"],
    limits=[(), (), SHARED[:1], SHARED[:1], SHARED, SHARED[::-1]],
    fair_key=[None, "account"],
    renamed=[None, None, True],
).map(lambda found: {name: value for name, value in found.items() if name != "rate_key" or "rate" in found})
schedule_options = mix(max_attempts=[None, 1, 2])
limit_options = mix(
    concurrency=[None, 1, 2, 3],
    rate=[None, None, (3, 50), (4, 1000)],
    key=[None, "account"],
    cost=[None, "cost"],
).map(lambda found: found if "rate" in found else {"concurrency": 2} | found)


@st.composite
def _deploys(draw):
    """The options of each task. Its `limits` are the options of each shared limit, by name."""
    shared, found = {name: draw(limit_options) for name in SHARED}, {}
    for name in TASKS:
        options = draw(task_options)
        found[name] = options | {"limits": {limit: shared[limit] for limit in options["limits"]}}
    return found | {name: draw(schedule_options) for name in (DECLARED, EVENT, SCHEDULED)}


deploys = _deploys()
job_options = mix(
    queue=[None, None, "bulk"],
    priority=[None, None, -1, 1],
    delay=[None, None, None, 30, 500],
    expires=[None, None, None, 20, 400],
    max_attempts=[None, None, None, 1, 3],
    cost=[None, None, 2, 3],
    tags=[None, None, TAGS[:1], TAGS[1:], TAGS],
    meta=[None, None, {"user": 1}, {"user": 2, "trace": 3}],
)
unique_options = st.sampled_from([{}, {}, {"unique": "k"}, {"unique": "k", "unique_for": 100}])
conditions = st.sampled_from(["ended", "failed"])
debounces = st.sampled_from([10, 30, (30, 45)])
tasks = st.sampled_from([TASKS[0], *TASKS])
accounts = st.sampled_from("aab")
picks = st.integers(0, 11)
parent_picks = st.just([]) | st.lists(st.integers(0, 2), max_size=2)
step_failures = st.sampled_from([[], [False], [True], [True, False], [False, True, False]])
costs = st.sampled_from([1, 2, 3])
maps = st.builds(
    Map,
    name=st.sampled_from(["pages", "pages", "notes"]),
    task=tasks,
    accounts=st.sampled_from(["ab", "aab", "b", ""]),
    options=st.just({}) | job_options,
    catches=st.booleans(),
)
_ENDINGS = ["return", "raise", "raise", "NeedsReview", "Retry", "limited Retry", "hold", "Fail", *WAITS]
endings = st.sampled_from([*_ENDINGS, None, None]).flatmap(lambda one: st.just(one) if one else maps)

pauses = st.sampled_from(
    [
        ("queue", "default"),
        ("queue", "bulk"),
        *(("task", name) for name in [*TASKS, DECLARED, EVENT, SCHEDULED]),
    ]
)
