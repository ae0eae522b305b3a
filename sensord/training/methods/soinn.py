"""A self-organising incremental neural network: nodes and ageing edges, fitted online to a stream of points."""

from typing import NamedTuple

import numpy as np

from sensord.jit import Array, jit_helper, kernel

MAX_EDGE_AGE = 50  # wins of an endpoint, after which an edge that was not renewed is removed
DENOISE_INTERVAL = 200  # points
NO_EDGE = -1


class Network(NamedTuple):
    nodes: np.ndarray  # float32 [capacity, inputs]
    wins: np.ndarray  # int32 [capacity]; 0 marks an unused node
    ages: np.ndarray  # int32 [capacity, capacity]: each edge's age, or NO_EDGE


def fit_network(points: np.ndarray, capacity: int) -> Network:
    """Fit a network of at most `capacity` nodes to `points`, in order."""
    nodes, wins = np.zeros((capacity, points.shape[1]), np.float32), np.zeros(capacity, np.int32)
    network = Network(nodes, wins, np.full((capacity, capacity), NO_EDGE, np.int32))
    _fit_network(network, np.ascontiguousarray(points, np.float32))
    live = wins > 0
    return Network(nodes[live], wins[live], network.ages[live][:, live])


@jit_helper(fastmath=True)
def _compute_squared_distance(one: Array, other: Array) -> float:
    """Return the squared Euclidean distance between two float32 vectors."""
    square = np.float32(0)
    for column in range(len(one)):
        square += (one[column] - other[column]) ** 2
    return float(square)


@jit_helper
def _compute_threshold(network: Network, node: int) -> float:
    """Return the squared distance to the furthest neighbour of `node` or, without edges, to the nearest node."""
    furthest, nearest = -1.0, np.inf
    for other in range(len(network.wins)):
        if network.ages[node, other] != NO_EDGE:
            furthest = max(furthest, _compute_squared_distance(network.nodes[node], network.nodes[other]))
    if furthest >= 0:
        return furthest
    for other in range(len(network.wins)):
        if network.wins[other] and other != node:
            nearest = min(nearest, _compute_squared_distance(network.nodes[node], network.nodes[other]))
    return nearest


@jit_helper
def _move_node(node: Array, point: Array, rate: float) -> None:
    """Move `node` towards `point` by the fraction `rate`. Both are float32 [input_count]."""
    for column in range(len(node)):
        node[column] += rate * (point[column] - node[column])


@jit_helper
def _update_winner(network: Network, winner: int, second: int, point: Array) -> None:
    """Move `winner` and its neighbours towards `point`, reset its edge to `second`, and age its other edges."""
    nodes, wins, ages = network
    wins[winner] += 1
    _move_node(nodes[winner], point, 1 / wins[winner])
    for other in range(len(wins)):
        if other == second:
            ages[winner, other] = ages[other, winner] = 0
        elif ages[winner, other] != NO_EDGE:
            age = ages[winner, other] + 1
            ages[winner, other] = ages[other, winner] = age if age <= MAX_EDGE_AGE else NO_EDGE
        if ages[winner, other] != NO_EDGE:
            _move_node(nodes[other], point, 0.01 / wins[other])


@jit_helper
def _remove_noise_nodes(network: Network) -> None:
    """Free the nodes that have no edge and a win count of 1."""
    for node in range(len(network.wins)):
        linked = False
        for other in range(len(network.wins)):
            linked |= network.ages[node, other] != NO_EDGE
        if network.wins[node] == 1 and not linked:
            network.wins[node] = 0


@kernel
def _fit_network(network: Network, points: Array) -> None:
    """Update `network` with each row of `points`, float32 [row_count, input_count]."""
    nodes, wins = network.nodes, network.wins
    for row in range(len(points)):
        if row % DENOISE_INTERVAL == 0:
            _remove_noise_nodes(network)
        winner = second = free = -1
        nearest = next_nearest = np.inf
        for node in range(len(wins)):
            if not wins[node]:
                free = node
                continue
            distance = _compute_squared_distance(nodes[node], points[row])
            if distance < nearest:
                winner, second, nearest, next_nearest = node, winner, distance, nearest
            elif distance < next_nearest:
                second, next_nearest = node, distance
        if (
            free >= 0
            and nearest > 0
            and (
                second < 0
                or nearest > _compute_threshold(network, winner)
                or next_nearest > _compute_threshold(network, second)
            )
        ):
            _move_node(nodes[free], points[row], 1.0)
            wins[free] = 1
        else:
            _update_winner(network, winner, second, points[row])
