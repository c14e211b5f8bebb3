"""A check's result, and how checks are declared."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from hwdetect.checks.evidence import Evidence

Status = Literal["ok", "info", "warn", "fail", "skip"]
Owner = Literal["script", "pod", "host"]  # Who can apply the fix.


class Finding(NamedTuple):
    id: str
    status: Status
    message: str
    effect: str | None = None
    fix: str | None = None
    owner: Owner | None = None


class Verdict(NamedTuple):
    status: Status
    message: str
    fix: str | None = None
    owner: Owner | None = None


class Check(NamedTuple):
    id: str
    effect: str
    judge: Callable[[Evidence], Verdict]
    about_the_job: bool  # It means nothing in host scope.


def check(id: str, effect: str, about_the_job: bool = False) -> Callable[[Callable[[Evidence], Verdict]], Check]:
    return lambda judge: Check(id, effect, judge, about_the_job)


def ok(message: str) -> Verdict:
    return Verdict("ok", message)


def skip(message: str) -> Verdict:
    return Verdict("skip", message)
