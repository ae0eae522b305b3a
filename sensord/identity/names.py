"""Find the host name or user name in a TEXT `value`. Each routine returns its bounds in `text` (uint8), or NO_NAME."""

import numpy as np

from sensord.analyzers.scanning import equals_ignoring_case, find_byte, has_prefix, strip_whitespace, to_lower
from sensord.capture.wire import read_u8
from sensord.jit import Array, Record, jit_helper

NO_NAME = 0, 0


@jit_helper(forceinline=True)
def get_bounds(value: Record) -> tuple[int, int]:
    """Return the bounds of all of `value`."""
    return np.int64(value.offset), np.int64(value.offset) + max(value.length, 0)  # type: ignore[return-value]


@jit_helper
def _find_prefix_end(text: Array, start: int, end: int, delimiter: int) -> int:
    index = find_byte(text, start, end, delimiter)
    return end if index < 0 else index


@jit_helper
def find_netbios_name(text: Array, value: Record) -> tuple[int, int]:
    """A computer's NetBIOS name has no dot, so a name with one is a DNS domain or a realm."""
    start, end = get_bounds(value)
    start, end = strip_whitespace(text, start, end)
    is_group = find_byte(text, start, end, ord(".")) >= 0 or equals_ignoring_case(text, start, end, b"workgroup")
    return NO_NAME if is_group else (start, end)


@jit_helper
def find_workstation_name(text: Array, value: Record, domain: Record) -> tuple[int, int]:
    """An NTLM client may state its DNS name. A local account's `domain` is the computer's NetBIOS name."""
    start, end = get_bounds(value)
    is_domain = value.length == domain.length
    for index in range(end - start if is_domain else 0):
        is_domain &= to_lower(read_u8(text, start + index)) == to_lower(read_u8(text, domain.offset + index))
    if is_domain or find_byte(text, start, end, ord(".")) < 0:
        return find_netbios_name(text, value)
    return strip_whitespace(text, start, end)


@jit_helper
def find_dhcp_name(text: Array, value: Record) -> tuple[int, int]:
    """Remove final dots."""
    start, end = get_bounds(value)
    while start < end and read_u8(text, end - 1) == ord("."):
        end -= 1
    return start, end


@jit_helper
def find_mdns_name(text: Array, value: Record) -> tuple[int, int]:
    """Select the label before `.local`, unless it names a service."""
    start, end = get_bounds(value)
    label_end = _find_prefix_end(text, start, end, ord("."))
    is_host = equals_ignoring_case(text, label_end, end, b".local") and read_u8(text, start) != ord("_")
    return (start, label_end) if is_host else NO_NAME


@jit_helper
def find_machine_name(text: Array, value: Record) -> tuple[int, int]:
    """Select the name of a machine account, which ends with `$`, in a principal."""
    start, end = get_bounds(value)
    end = _find_prefix_end(text, start, _find_prefix_end(text, start, end, ord("/")), ord("@"))
    return (start, end - 1) if start < end and read_u8(text, end - 1) == ord("$") else NO_NAME


@jit_helper
def find_user_name(text: Array, value: Record) -> tuple[int, int]:
    """Remove the realm from a principal. A machine account and an anonymous login have no user."""
    start, end = get_bounds(value)
    end = _find_prefix_end(text, start, end, ord("/"))
    is_machine = find_machine_name(text, value)[1] > 0 or (end - start == 4 and has_prefix(text, start, b"host"))
    return NO_NAME if is_machine or (end - start == 9 and has_prefix(text, start, b"WELLKNOWN")) else (start, end)
