"""Check every EVE line for a directory of captures: python -m benchmarks.plugins_schema CAPTURES SCHEMA.json"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jsonschema_rs

from sensord import analyze
from sensord.config import Config, Logs

if __name__ == "__main__":
    validator, counts = jsonschema_rs.validator_for(json.loads(Path(sys.argv[2]).read_text())), Counter()
    for capture in sorted(Path(sys.argv[1]).rglob("*.pcap*")):
        with tempfile.TemporaryDirectory() as directory:
            analyze(capture, directory, config=Config(logs=Logs(eve_flows=True)))
            for record in map(json.loads, Path(directory, "eve.json").read_text().splitlines()):
                counts[record["event_type"] if validator.is_valid(record) else "invalid"] += 1
        counts["captures"] += 1
    print(dict(counts))
    sys.exit(counts["invalid"] > 0)
