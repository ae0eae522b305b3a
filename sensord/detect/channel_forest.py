"""The trees of the channel model: one forest for every channel, and an ensemble for the few that are suspicious."""

from typing import NamedTuple

import numpy as np

from sensord.detect.forest import Forest

MIN_REFINED_MARGIN = -2.0  # the members differ by far less than its distance from a threshold


class ChannelForest(NamedTuple):
    first: Forest  # output 0 reads all features; output 1 only those of a beacon's rhythm and its server
    others: Forest  # further versions of output 0, fitted with other seeds

    def compute_margins(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the general margin and the beacon margin of each row of `features`."""
        general, beacon = self.first.compute_margins(features).T
        if len(rows := np.flatnonzero(general >= MIN_REFINED_MARGIN)):
            general[rows] = np.column_stack([general[rows], self.others.compute_margins(features[rows])]).mean(1)
        return general, beacon
