"""Groups identical hosts and says how each group differs from most."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hwdetect.fleet import Problem, Report
from hwdetect.fleet.facts import Facts, Sizes, facts_of, split_report

PER_DEVICE = re.compile(r"[A-Z]+ [0-9]+ ")
ABSENT = "none"


class Difference(NamedTuple):
    fact: str
    value: str
    usual: str
    usual_hosts: int


class Group(NamedTuple):
    hosts: list[str]
    differences: list[Difference]


class SharedFinding(NamedTuple):
    id: str | None
    status: str
    message: str | None
    fix: str | None
    hosts: list[str]


class Comparison(NamedTuple):
    ok: bool
    hosts: int
    groups: list[Group]  # The largest first.
    findings: list[SharedFinding]
    problems: list[Problem]


def compare(items: Iterable[Report | Problem], expected: int | None = None) -> Comparison:
    """Keeps only each host's name and each group's facts, so memory does not grow with the reports."""
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    findings: dict[tuple[str | None, str, str | None, str | None], list[str]] = {}
    problems, names = [], Counter[str]()
    # A report has a device's marketed size, or NVML's, which can be 7% less.
    sizes, device_sizes = Sizes(0.0025), Sizes(0.08)
    for item in items:
        if isinstance(item, Problem):
            problems.append(item)
            continue
        try:
            machine, checks = split_report(item.document)
        except ValueError as error:
            problems.append(Problem(item.source, str(error)))
            continue
        name = item.name or machine.get("hostname") or item.source
        names[name] += 1
        name += f" ({item.source})" * (names[name] > 1)
        groups.setdefault(tuple(facts_of(machine, sizes, device_sizes).items()), []).append(name)
        for check in checks:
            if check.get("status") in ("warn", "fail"):
                findings.setdefault(
                    (check.get("id"), check["status"], check.get("message"), check.get("fix")), []
                ).append(name)
    if expected and len(names) < expected:
        problems.append(Problem("--expect", f"{expected - len(names)} of {expected} hosts sent no report"))
    shared = sorted((SharedFinding(*key, hosts) for key, hosts in findings.items()), key=lambda finding: finding.status)
    fine = len(groups) == 1 and not problems and all(finding.status != "fail" for finding in shared)
    ranked = sorted(((dict(facts), hosts) for facts, hosts in groups.items()), key=lambda group: -len(group[1]))
    return Comparison(fine, names.total(), _differences(ranked), shared, problems)


def _differences(groups: list[tuple[Facts, list[str]]]) -> list[Group]:
    total = sum(len(hosts) for _, hosts in groups)
    votes: dict[str, Counter[str]] = {}
    for facts, hosts in groups:
        for fact, value in facts.items():
            votes.setdefault(fact, Counter())[value] += len(hosts)
    usual = {}
    for fact, counts in votes.items():
        counts[ABSENT] += total - counts.total()
        first = groups[0][0].get(fact, ABSENT)  # Settles a tie, so that of two inputs the first is the baseline.
        usual[fact] = max(counts.items(), key=lambda item: (item[1], item[0] == first))
    result = []
    for facts, hosts in groups:
        found = [Difference(fact, facts.get(fact, ABSENT), *usual[fact]) for fact in usual]
        found = [difference for difference in found if difference.value != difference.usual]
        if any(difference.fact == "accelerators" for difference in found):
            # With a device gone the later ones move up, so positions no longer pair like with like.
            found = [
                d
                for d in found
                if not PER_DEVICE.match(d.fact) or (d.fact.endswith("state") and d.value not in ("working", ABSENT))
            ]
        result.append(Group(hosts, found))
    return result
