"""Validate messages against profiles, compute their likelihoods, and describe violations."""

import numpy as np

from sensord.errors import SensordError
from sensord.inference.grammar import VALIDATION_RESULT, ViolationType, compile_grammar, validate_payloads
from sensord.inference.messages import Messages
from sensord.inference.profile import Profile
from sensord.jit import Record
lazy from sensord.inference.hsmm import Hsmm, compute_log_likelihoods

SCORED_BYTES = 64  # the prefix length used for a message's likelihood
TYPE_FIELD = "type"  # the field name reported for an unseen type


class ProfileValidator:
    """Validates against `profiles`. `profile_indices` selects one for each payload; the default is the first."""

    def __init__(self, *profiles: Profile) -> None:
        self._grammar = compile_grammar(profiles)
        try:
            self._models = Hsmm.stack_models([Hsmm.from_stored(profile.hsmm) for profile in profiles])
        except ValueError as error:
            raise SensordError(f"a profile's hsmm is damaged: {error}") from error

    def validate_payloads(self, payloads: Messages, profile_indices: np.ndarray | None = None) -> np.ndarray:
        """Return a VALIDATION_RESULT for each payload. A payload may contain several messages."""
        results = np.zeros(len(payloads), VALIDATION_RESULT)
        profile_indices = np.zeros(len(payloads), np.int64) if profile_indices is None else profile_indices
        validate_payloads(payloads.data, payloads.offsets, payloads.to_server, profile_indices, self._grammar, results)
        return results

    def compute_likelihoods(self, payloads: Messages, profile_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the mean log-likelihood per byte of each payload, in bits (at most 0)."""
        prefixes = payloads.select_messages(np.arange(len(payloads)), SCORED_BYTES)
        profile_indices = np.zeros(len(payloads), np.int64) if profile_indices is None else profile_indices
        return (
            compute_log_likelihoods(self._models, profile_indices, prefixes)
            / np.log(2)
            / np.maximum(prefixes.lengths, 1)
        )


def get_violated_field_name(profile: Profile, result: Record) -> str:
    """Return the name of the violated field. Like `describe_violation`, it includes no payload bytes."""
    if result["violation_type"] == ViolationType.UNSEEN_TYPE:
        return TYPE_FIELD
    return "length" if result["field"] < 0 else profile.types[result["type"]].fields[result["field"]].name


def describe_violation(profile: Profile, result: Record) -> str:
    location = f" of message type {result['type'] + 1}" if result["field"] >= 0 else ""
    actual, expected = result["found"], result["expected"]
    description = {
        ViolationType.INVALID_LENGTH: f"promises {expected} bytes where there are {actual}",
        ViolationType.UNSEEN_TYPE: f"has a value not seen in {profile.message_count} messages",
        ViolationType.OVERLONG_FIELD: f"has {actual} bytes where {expected} is the limit",
        ViolationType.WRONG_KEYWORD: "is not the keyword that belongs there",
        ViolationType.TRUNCATED: f"needs {expected} bytes where {actual} are left",
    }[ViolationType(result["violation_type"])]
    return f"field {get_violated_field_name(profile, result)}{location} {description}"
