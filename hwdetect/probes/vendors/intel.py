"""Intel GPUs, as Level Zero numbers them."""

import re

from hwdetect.model import Accelerator
from hwdetect.probes.masks import Grammar, visible
from hwdetect.probes.pci import Function
from hwdetect.probes.vendors.common import Found, Survey, identified, part_of

ZE_AFFINITY_MASK = Grammar("ZE_AFFINITY_MASK", empty_means_all=True, reorders=False)
INTEGRATED_SLOT = "0000:00:02."
INTEGRATED_IDS = ("8086:7d55", "8086:64a0")  # They are called Arc, and a guest can have them in any slot.


def probe(survey: Survey, functions: list[Function]) -> Found:
    env = survey.host.env
    cards = [_card(survey, function) for function in functions]
    tiles = {card.id: survey.catalog.variants.get(card.variant or "", {}).get("tiles") or 1 for card in cards}
    if not (survey.for_job and env("ZE_ENABLE_PCI_ID_DEVICE_ORDER") == "1"):
        cards.sort(key=lambda card: card.integrated)
    if survey.for_job and (env("ZE_FLAT_DEVICE_HIERARCHY") or "").strip() == "COMPOSITE":
        devices = _composite(survey, cards, tiles)
    else:
        devices = [
            _tile(card, f"/tile{tile}", tile, tiles[card.id]) if tiles[card.id] > 1 else card
            for card in cards
            for tile in range(tiles[card.id])
        ]
        devices = survey.mask(ZE_AFFINITY_MASK, devices)
    return Found(devices, survey.module_version("i915", "xe"))


def _card(survey: Survey, function: Function) -> Accelerator:
    card = survey.card(function, "gpu", "intel")
    if function.id in INTEGRATED_IDS or (function.address.startswith(INTEGRATED_SLOT) and not card.model):
        card = card._replace(integrated=True)
    if broken := survey.broken(card, function, ("i915", "xe")):
        return broken
    node = survey.render_node(function)
    card = survey.grant(card, node) if node else survey.no_node(card, f"{function.folder}/drm")
    if survey.host.exists(f"{function.folder}/physfn") and not card.integrated:
        return part_of(card, "", "virtual function")
    return card


def _tile(card: Accelerator, suffix: str, tile: int, tiles: int) -> Accelerator:
    memory = card.memory_bytes and card.memory_bytes // tiles
    return identified(part_of(card, suffix, f"tile {tile}"), {"memory_bytes": memory}, f"1/{tiles} of the card's")


def _composite(survey: Survey, cards: list[Accelerator], tiles: dict[str, int]) -> list[Accelerator]:
    """Each card is one device, which an entry such as `0.1` cuts down to one tile."""
    candidates = visible(cards)
    picked: dict[str, list[int]] = {}

    def card_of_tile(entry: str) -> list[str]:
        found = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", entry)
        card = candidates[int(found[1])] if found and int(found[1]) < len(candidates) else None
        if not (found and card and int(found[2]) < tiles[card.id]):
            return []
        picked.setdefault(card.id, []).append(int(found[2]))
        return [card.id, entry]  # The entry itself keeps two tiles of a card from looking like a repeat.

    cards = survey.mask(ZE_AFFINITY_MASK, cards, named=card_of_tile)
    return [
        _tile(card, "", picked[card.id][0], tiles[card.id])
        if len(set(picked.get(card.id, ()))) == 1 < tiles[card.id]
        else card
        for card in cards
    ]
