"""Entries that list jobs by their unique key and by their tags. Each comes and goes with its job."""

from pseudocron.model import lanes
from pseudocron.model.checks import check_name
from pseudocron.model.errors import InvalidInput
from pseudocron.model.job import JobData, job_id
from pseudocron.model.record import Record, digest, to_body
from pseudocron.stores.transaction import Transaction

MAX_TAGS = 10  # each is a record
MAX_TAG_LENGTH = 200


def check_tag(value: object) -> str:
    return check_name(value, "a tag", MAX_TAG_LENGTH)


def check_tags(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise InvalidInput(f'tags must be a list, such as ["user:7"], not {type(value).__name__}')
    tags = tuple(dict.fromkeys(map(check_tag, value)))
    if len(tags) > MAX_TAGS:
        raise InvalidInput(f"A job may have up to {MAX_TAGS} tags, with those of its parent, not {len(tags)}")
    return tags


def unique_lane(unique: str) -> str:
    return lanes.BY_UNIQUE_KEY + digest(unique)


def tag_prefix(tag: str) -> str:
    """The hook follows, so that a search for a tag's parents need not read their many children."""
    return f"{lanes.BY_TAG}{digest(tag)}|"


def entries(job_key: str, data: JobData) -> list[Record]:
    """The body of each is the job's key."""
    places = [
        (f"tagged:{job_id(job_key)}:{digest(tag)[:16]}", lanes.name(tag_prefix(tag), data.hook))
        for tag in data.tags
    ]
    if data.unique:
        places.append((f"tag:{job_key}", unique_lane(data.unique)))
    return [Record(key, lane, data.created, to_body(job_key)) for key, lane in places]


def keys(job_key: str, data: JobData) -> list[str]:
    return [entry.key for entry in entries(job_key, data)]


def set_tags(transaction: Transaction, job_key: str, data: JobData, tags: tuple[str, ...]) -> None:
    transaction.load(old := keys(job_key, data))
    for key in old:
        transaction.delete(key)
    data.tags = tags
    transaction.put_all(entries(job_key, data))
