"""Read the logs of Zeek and Suricata: alerts, connections and application records."""
