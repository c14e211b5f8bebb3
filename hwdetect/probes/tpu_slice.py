"""The slice that a TPU host belongs to. The chips on the bus outrank what names and tables say."""

import re
from math import prod

from hwdetect.host import Host
from hwdetect.model import Accelerator, Slice
from hwdetect.registry.slices import format_shape, generation_named, parse_shape
from hwdetect.text import natural

FILES = ("/etc/tpu/tpu-env", "/home/tpu-runtime/tpu-env")
KEYS = ("ACCELERATOR_TYPE", "TOPOLOGY", "WORKER_ID", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")
METADATA = dict.fromkeys(("tpu-env", "accelerator-type", "agent-worker-number", "error"), str)

Settings = dict[str, tuple[str, str]]  # Key to value and source.


def read_slice(host: Host, chips: list[Accelerator], metadata: bool) -> Slice | None:
    settings = _settings(host, metadata)
    (name, source), (topology, _) = (settings.get(key, ("", "")) for key in ("ACCELERATOR_TYPE", "TOPOLOGY"))
    if not name and not topology:
        return None
    source = source or settings["TOPOLOGY"][1]
    stem, _, size = name.lower().partition("-")
    generation = generation_named(stem or chips[0].model or "")
    model = generation.model if generation else stem
    cores = chips[0].tensor_cores
    if not cores or model != chips[0].model or (name and not re.fullmatch("[1-9][0-9]{0,6}", size)):
        message = f"the slice {name or topology!r} does not fit the {chips[0].name or 'unknown'} chips on the bus"
        host.warn("tpu-slice", message, source)
        return None
    shape = (
        parse_shape(topology.lower()) if re.fullmatch(r"(?i)([1-9][0-9]{0,3}x){1,2}[1-9][0-9]{0,3}", topology) else ()
    )
    count = int(size) // cores if name else prod(shape or (0,))
    if topology and prod(shape or (0,)) != count:
        host.warn("tpu-slice", f"the topology {topology!r} does not fit the slice {name}", settings["TOPOLOGY"][1])
        shape = ()
    elif not topology and generation:
        shape = next(iter(generation.shapes_of(count)), ())
    if not count:
        return None
    hosts, rest = divmod(count, len(chips))
    if count < len(chips) or rest:
        host.warn("tpu-slice", f"a slice of {count} chips cannot be made of hosts with {len(chips)}", source)

    def number(key: str) -> int | None:
        try:
            return natural(settings[key][0]) if key in settings else None
        except ValueError as error:
            host.warn("tpu-slice", f"{key}: {error}", settings[key][1])
            return None

    return Slice(
        f"{generation.names[0] if generation else model}-{count * cores}",
        count,
        format_shape(shape) or None,
        None if rest else hosts,
        number("WORKER_ID"),
        number("MEGASCALE_NUM_SLICES"),
        number("MEGASCALE_SLICE_ID"),
        sources={
            "name": source,
            "topology": settings["TOPOLOGY"][1] if topology else "the most cube-like shape of that size",
            "hosts": f"{len(chips)} chips on this host's bus",
        },
    )


def parse_tpu_env(text: str) -> dict[str, str]:
    """Lines of KEY: 'value' or KEY="value"."""
    lines = (re.fullmatch(r"(?:export )?(\w+)\s*[:=]\s*(.*)", line.strip()) for line in text.splitlines())
    values = {line[1].upper().removeprefix("TPU_"): line[2].strip("'\" ") for line in lines if line}
    return {key: values[key] for key in KEYS if values.get(key)}


def _settings(host: Host, metadata: bool) -> Settings:
    """The environment wins over the files, and they over the metadata server."""
    layers: list[Settings] = []
    if metadata:
        answer = host.ask("metadata", METADATA, server=host.setting("GCE_METADATA_HOST")) or {}
        if answer.get("error"):
            host.warn("source-failed", f"the metadata server failed: {answer['error']}", "metadata")
        values = {"ACCELERATOR_TYPE": answer.get("accelerator-type"), "WORKER_ID": answer.get("agent-worker-number")}
        values |= parse_tpu_env(answer.get("tpu-env") or "")
        layers.append({key: (value.strip(), "the metadata server") for key, value in values.items() if value})
    for path in reversed(FILES):
        found = host.read(path, parse_tpu_env, newline=False) or {}
        layers.append({key: (value, path) for key, value in found.items()})
    variables = {key: key if key.startswith("MEGASCALE") else f"TPU_{key}" for key in KEYS}
    layers.append({key: (text, name) for key, name in variables.items() if (text := (host.env(name) or "").strip())})
    settings: Settings = {}
    for layer in layers:
        names = {found["ACCELERATOR_TYPE"][0].lower() for found in (settings, layer) if "ACCELERATOR_TYPE" in found}
        settings = layer if len(names) > 1 else settings | layer  # Never one slice's name with another's topology.
    return settings
