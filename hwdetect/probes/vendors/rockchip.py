"""Rockchip NPUs, which are part of the system on a chip."""

from hwdetect.model import Accelerator
from hwdetect.probes.pci import Function
from hwdetect.probes.vendors import platform_npus
from hwdetect.probes.vendors.common import Found, Survey, identified
from hwdetect.registry.catalog import shared_facts


def probe(survey: Survey, functions: list[Function]) -> Found:
    facts = shared_facts(survey.catalog.of_model("rknpu"))
    devices = []
    for node in platform_npus(survey):
        device = Accelerator(node.rpartition("/")[2], "npu", "rockchip")
        devices.append(survey.grant(survey.placed(identified(device, facts, f"the driver of {node}"), None), node))
    return Found(devices, survey.module_version("rknpu"))
