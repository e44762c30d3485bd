"""Looking at, and tampering with, what an instance stores."""

from dataclasses import dataclass, field

from pseudocron.model.record import new_rev


@dataclass
class Traffic:
    calls: list = field(default_factory=list)  # the name of each store call
    rows: int = 0  # records and lanes read
    characters: int = 0  # of their bodies and payloads

    def clear(self):
        self.calls, self.rows, self.characters = [], 0, 0


def watch(cron):
    """Count this instance's use of its store from now on."""
    store, traffic = cron.runtime.store, Traffic()

    def counted(name, call):
        def counting(*args, **options):
            result = call(*args, **options)
            traffic.calls.append(name)
            if name not in ("write", "count"):
                traffic.rows += len(result)
            if name in ("get", "scan", "heads", "claim"):
                records = result.values() if name == "get" else result
                traffic.characters += sum(len(one.body) + len(one.payload) for one in records)
            return result

        return counting

    for name in "get", "lanes", "scan", "heads", "count", "claim", "write":
        setattr(store, name, counted(name, getattr(store, name)))
    return traffic


def all_records(cron):
    store = cron.runtime.store
    return store.scan([lane for lane in store.lanes("") if not lane.startswith("!")], 100_000)


def damage(job):
    store = job.site.store
    record = store.get([job.record.key])[job.record.key]
    record.body = "{not json"
    assert store.write([], [record], [], new_rev())
