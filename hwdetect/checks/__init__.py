"""doctor: evidence is gathered once, and each check is a pure function of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwdetect.checks import access, gpu_health, limits, links, software
from hwdetect.checks.evidence import Evidence, gather
from hwdetect.checks.finding import Check, Finding, skip
from hwdetect.detection import examine
from hwdetect.errors import describe
from hwdetect.host import Host
from hwdetect.model import SCHEMA, Machine, plain
from hwdetect.options import Options

CHECKS = (*access.CHECKS, *gpu_health.CHECKS, *software.CHECKS, *links.CHECKS, *limits.CHECKS)


class Diagnosis(NamedTuple):
    machine: Machine
    checks: tuple[Finding, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "machine": self.machine.to_dict(), "checks": plain(self.checks)}


def diagnose(host: Host, options: Options, checks: Sequence[Check] = CHECKS) -> Diagnosis:
    machine = examine(host, options._replace(purpose="diagnosis"))
    evidence = gather(host, machine, options)
    machine = machine._replace(warnings=host.warnings)
    evidence = evidence._replace(machine=machine)
    return Diagnosis(machine, tuple(_finding(check, evidence, options) for check in checks))


def _finding(check: Check, evidence: Evidence, options: Options) -> Finding:
    try:
        verdict = skip("host scope") if check.about_the_job and options.scope == "host" else check.judge(evidence)
    except Exception as error:
        verdict = skip(f"the check itself failed: {describe(error)}")
    return Finding(
        check.id, verdict.status, verdict.message, check.effect if verdict.fix else None, verdict.fix, verdict.owner
    )
