"""The training methods: feature selection, oversampling, summaries and SOINN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sensord.schema.families import get_family
from sensord.schema.family import FeatureSubset
from sensord.training.data.table import Rows
from sensord.training.detector import feature_subsets
from sensord.training.methods.autoencoder import SPARSITY, compute_sparsity_penalty
from sensord.training.methods.fine_tuning import compute_anchor_loss, compute_separation_loss
from sensord.training.methods.oversampling import TARGET_ROW_COUNT, synthesize_rows
from sensord.training.methods.selection import AGENTS, ITERATIONS, SEARCHES, select_features
from sensord.training.methods.soinn import MAX_EDGE_AGE, NO_EDGE, fit_network
from sensord.training.methods.summaries import MIN_CLUSTER_ROWS, summarise_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("search", SEARCHES)
def test_search_finds_target_subset_within_evaluation_limit(search, rng):
    expected, evaluations = np.arange(30) % 3 == 0, []
    found = SEARCHES[search](lambda mask: evaluations.append(1) or (mask == expected).mean(), 30, rng)
    assert (found == expected).sum() >= 29  # the best of as many random guesses has about 24
    assert len(evaluations) <= AGENTS * (ITERATIONS + 1)


@pytest.mark.parametrize("search", SEARCHES)
def test_selection_retains_discriminative_features(search, make_rows, rng):
    table = make_rows(benign=200, flood=60, scan=60)
    selected = select_features(table.to_scaled_rows(table.classes), None, search, rng)
    assert {table.names[index] for index in selected} == {"rate", "peers"}


def test_adasyn_samples_near_class_boundary_and_smote_uniformly(rng):
    benign, rare = (
        rng.normal(0, 1, (900, 2)),
        np.vstack([rng.normal(0, 1, (10, 2)), rng.normal(30, 1, (10, 2))]),
    )
    scaled, labels = np.vstack([benign, rare]).astype(np.float32), np.repeat([0, 1], [900, 20])
    for adaptive, expected_fraction in (True, 1), (False, 0.5):
        synthetic, origins = synthesize_rows(scaled, labels, adaptive, rng)
        assert len(synthetic) == TARGET_ROW_COUNT - 20
        assert (origins < 910).mean() == pytest.approx(expected_fraction, abs=0.1)


def test_summaries_preserve_moments_and_minimum_cluster_size(make_rows, rng):
    table = make_rows(benign=2000, scan=50)
    scaled = table.to_scaled_rows(table.classes)
    unmerged = summarise_rows(table.names, table.classes, scaled, 100, rng)
    assert unmerged.counts.min() >= MIN_CLUSTER_ROWS
    assert not {row.tobytes() for row in scaled.inputs} & {row.tobytes() for row in unmerged.statistics[:, 0]}
    assert len(unmerged.merge_clusters()) < 0.6 * len(unmerged)
    for summaries in unmerged, unmerged.merge_clusters():
        assert np.bincount(summaries.labels, summaries.counts).tolist() == [2000, 50]
        drawn = summaries.draw_rows(np.arange(len(summaries)).repeat(10 * summaries.counts.astype(int)), rng)
        assert drawn.mean(0) == pytest.approx(scaled.inputs.mean(0), abs=0.02)
        assert drawn.std(0) == pytest.approx(scaled.inputs.std(0), abs=0.02)


def test_binary_feature_is_sampled_as_binary(rng):
    inputs = np.float32([[2, 7]] * 80 + [[5, 7]] * 20)
    single_cluster = summarise_rows("ab", ("benign", "x"), Rows(inputs, np.ones(100, int), np.ones(100)), 1, rng)
    drawn = single_cluster.draw_rows(np.zeros(5000, int), rng)
    assert (drawn[:, 1] == 7).all()
    assert [np.isclose(drawn[:, 0], value).mean() for value in (2, 5)] == pytest.approx([0.8, 0.2], abs=0.02)


def test_soinn_fits_two_disconnected_clusters(rng):
    points = rng.normal(0, 1, (4000, 2)) + 40 * rng.integers(2, size=(4000, 1))
    nodes, _, ages = fit_network(points, 40)
    side = nodes[:, 0] > 20
    assert len(nodes) <= 40
    assert min(side.sum(), (~side).sum()) >= 4
    assert np.abs(nodes - 40 * side[:, None]).max() < 5
    assert (ages[side][:, ~side] == NO_EDGE).all()
    assert (ages == ages.T).all()
    assert 0 < ages.max() <= MAX_EDGE_AGE


def test_losses_are_minimal_at_expected_points():
    penalties = {
        rate: float(compute_sparsity_penalty(torch.full((9, 3), np.arctanh(rate)))) for rate in (0.05, SPARSITY, 0.6)
    }
    assert penalties[SPARSITY] == pytest.approx(0, abs=1e-6)
    assert min(penalties[0.05], penalties[0.6]) > 0.1
    assert compute_anchor_loss(torch.tensor([[2.0, 2.0]]), torch.zeros(1, 2), torch.tensor([1.0, 4.0])) == 2.5
    nodes, node_labels = torch.tensor([[0.0], [4.0]]), torch.tensor([0, 1])
    losses = [
        float(compute_separation_loss(torch.tensor([[position]]), node_labels[:1], nodes, node_labels))
        for position in (0.0, 2.0, 4.0)
    ]
    assert losses[0] < 0.01 < 1 < losses[1] < losses[2]


def test_undeclared_feature_in_subset_is_rejected(monkeypatch):
    family = replace(get_family("port_scan"), feature_subsets=(FeatureSubset("pair_pears+"),))
    monkeypatch.setattr(feature_subsets, "get_family", lambda name: family)
    with pytest.raises(ValueError, match="undeclared features: pair_pears"):
        list(feature_subsets.assign_feature_subsets("port_scan", np.ones((2, 1)), np.zeros((2, 1)), ["pair_peers"]))
