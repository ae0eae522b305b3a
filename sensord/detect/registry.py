"""The detectors that every engine runs."""

from sensord.detect.activities.arp_spoofing import ArpSpoofingDetector
from sensord.detect.activities.guessing import GuessingDetector
from sensord.detect.activities.industrial import IndustrialDetector
from sensord.detect.activities.lateral import LateralMovementDetector
from sensord.detect.activities.name_spoofing import NameSpoofingDetector
from sensord.detect.activities.roles import RoleDetector
from sensord.detect.activities.slow_scans import SlowScanDetector
from sensord.detect.channels import ChannelDetector
from sensord.detect.detector import Detector
from sensord.detect.dns_tunnels.detector import DnsTunnelDetector
from sensord.detect.web.detector import WebDetector

DETECTORS: tuple[type[Detector], ...] = (
    ChannelDetector,
    WebDetector,
    ArpSpoofingDetector,
    DnsTunnelDetector,
    GuessingDetector,
    IndustrialDetector,
    LateralMovementDetector,
    NameSpoofingDetector,
    RoleDetector,
    SlowScanDetector,
)
