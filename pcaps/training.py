"""The training set: several captures of each scenario, with background traffic and varied capture conditions."""

from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

from pcaps import attacks, benign  # noqa: F401  (they register the scenarios)
from pcaps.benign import devices, lan, monitoring, servers, vendors, web, windows
from pcaps.manifest import ManifestEntry, format_capture_path
from pcaps.scenarios import ATTACK_SCENARIOS, BENIGN_SCENARIOS, AttackScenario, BenignScenario
from pcaps.wire.capture_builder import MAX_SNAPLEN, CaptureBuilder, CapturedDirections
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import RandomSource

BACKGROUND_ACTIVITIES = (
    *[web.generate_browsing] * 5,
    *(
        web.generate_update_checks,
        web.generate_api_client,
        devices.generate_ntp,
        devices.generate_push_service,
        lan.generate_discovery,
        monitoring.generate_ping,
    ),
    *(
        servers.generate_web_server,
        servers.generate_mail_client,
        windows.generate_file_shares,
        windows.generate_domain_members,
        vendors.generate_vendor_protocol,
    ),
)


def write_training_captures(output_directory: Path, seed: int, capture_fraction: float = 1) -> Iterator[ManifestEntry]:
    """Write `capture_fraction` of each scenario's captures (at least one), and yield their manifest entries."""
    scenarios: list[BenignScenario | AttackScenario] = [*BENIGN_SCENARIOS, *ATTACK_SCENARIOS]
    for scenario in scenarios:
        for index in range(max(1, round(scenario.capture_count * capture_fraction))):
            yield write_capture(output_directory, scenario, index, seed)


def write_capture(
    output_directory: Path, scenario: BenignScenario | AttackScenario, index: int, seed: int
) -> ManifestEntry:
    """Write capture `index` of `scenario`. Its bytes depend on no other scenario."""
    label = scenario.family if isinstance(scenario, AttackScenario) else "benign"
    file = format_capture_path(label, scenario.name, index)
    builder = _create_builder(f"training {seed} {file}", index + crc32(scenario.name.encode()), label)
    if isinstance(scenario, AttackScenario):
        ipv6 = _generate_attack(builder, scenario)
    else:
        ipv6 = _generate_benign(builder, scenario)
    (output_directory / file).parent.mkdir(parents=True, exist_ok=True)
    with (output_directory / file).open("wb") as capture:
        builder.flush(capture)
    attackers, victims = (
        ",".join(host.format_address(ipv6) for host in hosts) for hosts in (builder.attackers, builder.victims)
    )
    return ManifestEntry(file, label, attackers, victims)


def _create_builder(seed: str, condition_index: int, label: str) -> CaptureBuilder:
    """Truncate or drop a direction at the same rates in every class, so that neither predicts the label."""
    rng = RandomSource("conditions " + seed)
    is_truncated = condition_index % 7 == 3
    snaplen = rng.choose_one(96, 96, 128, 200) if is_truncated else rng.choose_one(MAX_SNAPLEN, 640, 640)
    directions: CapturedDirections = "both"
    if condition_index % 9 == 5:
        directions = "servers" if label == "benign" and condition_index % 4 == 0 else "clients"
    return CaptureBuilder(seed, snaplen, directions)


def _generate_benign(builder: CaptureBuilder, scenario: BenignScenario) -> bool:
    rng, host = builder.rng, builder.network.create_internal_host()
    seconds = rng.log_uniform(*scenario.duration_range)
    builder.run_activity(scenario.activity, host, 0, seconds, scenario.max_packets)
    last_time = max((time for time, _ in builder.frames), default=seconds)
    if rng.bernoulli(0.25):  # the capture starts mid-stream
        builder.frames.sort()
        del builder.frames[: int(len(builder.frames) * rng.uniform(0.02, 0.3))]
    _add_background(builder, [host], min(last_time, seconds))
    return builder.ipv6


def _generate_attack(builder: CaptureBuilder, scenario: AttackScenario) -> bool:
    """Generate the attack and its background traffic, and return whether the attack used IPv6."""
    rng = builder.rng
    builder.set_activity_limits(rng.choose_one(0.001, rng.log_uniform(0.5, 120)), max_packets=scenario.max_packets)
    scenario.attack(builder)
    ipv6, last_time = builder.ipv6, max(time for time, _ in builder.frames)
    if rng.bernoulli(0.75):
        involved = [host for hosts in (builder.attackers, builder.victims) for host in list(hosts)[:1] if not host.hops]
        _add_background(builder, involved, last_time * rng.uniform(1, 1.3))
    return ipv6


def _add_background(builder: CaptureBuilder, involved: list[Host], end: float) -> None:
    """Add benign traffic of `involved` and of other hosts. Some of it starts before the capture."""
    rng, mostly_ipv6 = builder.rng, builder.ipv6
    builder.duration = end
    hosts = [host for host in involved if rng.bernoulli(0.7)] + [
        builder.network.create_internal_host() for _ in range(rng.randint(0, 2))
    ]
    for host in hosts:
        for activity in rng.sample(BACKGROUND_ACTIVITIES, rng.randint(1, 2)):
            builder.ipv6 = mostly_ipv6 and rng.bernoulli(0.7)
            builder.run_activity(
                activity, host, rng.choose_one(-3, 0, rng.uniform(0, 0.8) * end), end, rng.log_uniform_int(100, 700)
            )
