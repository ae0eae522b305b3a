"""Compare the table of MAC and address bindings with a dictionary."""

import numpy as np

from sensord.detect.activities.bindings import ADDRESS, BINDING_TIMEOUT, MAC, MAX_ENTRIES, MAX_LISTED, BindingTable


def test_table_lists_the_latest_values_until_they_expire():
    rng, table, expected, time = np.random.default_rng(0), BindingTable(), {}, 0
    for _ in range(2000):
        time += int(rng.integers(BINDING_TIMEOUT // 50))
        vlan, mac, address = rng.integers([2, 8, 8]).tolist()
        table.add_bindings(np.array([[time, vlan, mac, address]]))
        for key, value in ((vlan, MAC, mac), address), ((vlan, ADDRESS, address), mac):
            expiry, values = expected.get(key, (0, []))
            values = [*(each for each in values if each != value and time < expiry), value][-MAX_LISTED:]
            expected[key] = time + BINDING_TIMEOUT, values
            assert table.list_values(*key, time) == values
    restored = BindingTable.from_arrays(table.to_arrays())
    for key, (expiry, values) in expected.items():
        assert (restored.list_values(*key, expiry - 1), restored.list_values(*key, expiry)) == (values, [])


def test_flood_of_bindings_keeps_a_contested_address():
    table, numbers = BindingTable(), np.arange(100, 100 + MAX_ENTRIES)
    table.add_bindings(np.array([[0, 0, 1, 7], [0, 0, 2, 7]]))
    table.add_bindings(np.column_stack([numbers, 0 * numbers, numbers, numbers]))
    assert table.list_values(0, ADDRESS, 7, 1) == [1, 2]
    assert table.evicted_count == MAX_ENTRIES + 3
