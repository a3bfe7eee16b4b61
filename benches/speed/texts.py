"""Requests for measuring speculation. SmolLM2 answers the first two mostly from their prompts."""

from typing import Any

RUN = 16  # characters: a shorter match is chance

NOTE = (
    "The boiler was serviced on Monday, and the engineer replaced the pressure valve in the "
    "cellar. She also bled the radiators in the hall and the kitchen, and found that the "
    "thermostat upstairs reads two degrees too high. The filter should be cleaned again before "
    "winter. Her report and the invoice are in the blue folder next to the fuse box."
)
ENTITIES = [
    "light.kitchen_ceiling_lamp",
    "light.living_room_floor_lamp",
    "switch.garage_door_opener",
    "climate.upstairs_hall_thermostat",
    "cover.bedroom_window_blind",
    "media_player.dining_room_speaker",
    "sensor.cellar_boiler_pressure",
    "lock.garden_shed_padlock",
]

EDIT: dict[str, Any] = {
    "prompt": f"Repeat this text, and change Monday to Friday.\n\n{NOTE}",
    "max_tokens": 64,
}
ENTITY_LIST: dict[str, Any] = {
    "prompt": f"These are the devices: {ENTITIES}\n\nList all of the devices as JSON.".replace(
        "'", '"'
    ),
    "schema": {
        "type": "object",
        "properties": {
            "entity_ids": {"type": "array", "items": {"enum": ENTITIES}, "minItems": len(ENTITIES)}
        },
        "required": ["entity_ids"],
    },
    "max_tokens": 64,
}
PROSE: dict[str, Any] = {
    "prompt": "Explain how a heat pump warms a house in winter.",
    "max_tokens": 64,
}


def repeated_share(answer: str, prompt: str) -> float:
    """The share of an answer's characters that lie in runs which the prompt has too."""
    starts = (at for at in range(len(answer) - RUN + 1) if answer[at : at + RUN] in prompt)
    return len({at + offset for at in starts for offset in range(RUN)}) / max(len(answer), 1)
