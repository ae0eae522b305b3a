"""The registry of training scenarios. The modules of `benign` and `attacks` add to it on import."""

from collections.abc import Callable
from dataclasses import dataclass

from pcaps.wire.capture_builder import Activity, CaptureBuilder

Attack = Callable[[CaptureBuilder], None]


@dataclass(frozen=True)
class BenignScenario:
    name: str  # part of each capture's file name, and therefore of its seed
    activity: Activity
    capture_count: int
    duration_range: tuple[float, float]
    max_packets: int  # approximate


@dataclass(frozen=True)
class AttackScenario:
    name: str  # part of each capture's file name, and therefore of its seed
    attack: Attack
    family: str
    capture_count: int
    max_packets: int


BENIGN_SCENARIOS: list[BenignScenario] = []
ATTACK_SCENARIOS: list[AttackScenario] = []


def register_benign[AnyActivity: Activity](
    name: str, capture_count: int, duration_range: tuple[float, float], max_packets: int = 4000
) -> Callable[[AnyActivity], AnyActivity]:
    """Register a host's benign activity as the subject of `capture_count` captures."""

    def register(activity: AnyActivity) -> AnyActivity:
        BENIGN_SCENARIOS.append(BenignScenario(name, activity, capture_count, duration_range, max_packets))
        return activity

    return register


def register_attack[AnyAttack: Attack](
    name: str, family: str, capture_count: int, max_packets: int = 8000
) -> Callable[[AnyAttack], AnyAttack]:
    """Register an attack scenario. It must call `CaptureBuilder.label_attack` before it sends a packet."""

    def register(scenario: AnyAttack) -> AnyAttack:
        ATTACK_SCENARIOS.append(AttackScenario(name, scenario, family, capture_count, max_packets))
        return scenario

    return register
