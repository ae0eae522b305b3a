"""What a benign first half removes from the second: python -m benchmarks.site_baseline [--held-out build/held-out]

The inputs are the long benign captures and the sets of logs. Incidents of every severity count. The default threshold
leaves few, so the channel model's threshold is also lowered by each of `--offsets`, as if it fitted the site badly.
"""

import argparse
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.background import analyze_frames, read_frames, shift_frames
from benchmarks.channel_corpus import open_source
from benchmarks.detection import Result, is_found
from benchmarks.held_out import use_held_out_models
from benchmarks.memory import replace_with_noise
from benchmarks.splits import ReferenceCapture, ReferenceLogSet, read_reference_captures, read_reference_log_sets
from sensord import Config, analyze, teach
from sensord.capture.batching import concatenate_frames
from sensord.capture.points import ALL_TIME
from sensord.capture.records import SECOND, Frames
from sensord.capture.stats import CaptureStats
from sensord.capture.times import to_datetime
from sensord.detect.channel_model import ChannelModel
from sensord.detect.model import Model
from sensord.detect.prototypes.lessons import LessonPrototypes
from sensord.detect.prototypes.shipped import load_shipped_memory
from sensord.engine.source import Source
from sensord.incidents.incident import Incident
from sensord.schema.families import BENIGN
from sensord.sources.logs.stored import StoredLogs
from sensord.training.incremental.file_lessons import Traffic, build_benign_lesson
from sensord.training.incremental.replay import attach_lessons
from sensord.training.prototypes.selection import ChannelSelector, ScoredChannels

MIN_HALF_DURATION, MIN_PACKETS = 600 * SECOND, 2000  # of a long capture
ATTACKS_PER_CAPTURE, MAX_ATTACK_BYTES = 10, 1 << 20


def teach_baseline(source: Source, model: Model) -> dict[str, Model]:
    """Return `model` with the prototypes and verdicts of `teach --label benign`, and with noise as the prototypes."""
    memory, channel_model, traffic = load_shipped_memory(), ChannelModel.load(), Traffic()
    chunks = traffic.extract_channels([source], model, channel_model.name_weights)
    scored = ScoredChannels.from_chunks(channel_model, chunks)
    selector = ChannelSelector(channel_model, memory, LessonPrototypes(memory, []))
    incidents = [each for each in traffic.incidents if not each.patterns]
    lesson = build_benign_lesson(selector, scored, incidents, "", force=False).lesson
    lessons = {"with": lesson, "noise": replace(lesson, patterns=[*map(replace_with_noise, lesson.patterns)])}
    return {name: attach_lessons(model, model.version, [each]) for name, each in lessons.items()}


def count_found(attacks: Sequence, incidents: Sequence[Incident]) -> int:
    return sum(is_found(attack, Result.from_incidents(incidents, 0).incidents) for attack in attacks)


def measure_logs(log_set: ReferenceLogSet, model: Model) -> Counter[str]:
    """The attacks in a set of logs are there from the start, so the first half holds them too."""
    batches = open_source(log_set.path).read_batches()
    middle = int(np.median(np.concatenate([each.flows.records["connection"]["start"] for each in batches])))
    logs = StoredLogs.from_paths(sorted(log_set.path.rglob("*.log*")), range(ALL_TIME.start, middle))
    models = {"without": model} | teach_baseline(logs.create_source(Config(), CaptureStats(), Counter()), model)
    counts = Counter({"attacks from the start": len(log_set.attacks)})
    for name, each in models.items():
        incidents = analyze([*logs.kinds], model=each, since=to_datetime(middle)).incidents
        counts[f"false {name}"] = sum(log_set.is_clean_host(incident.src) for incident in incidents)
        counts[f"attacks from the start found {name}"] = count_found(log_set.attacks, incidents)
    return counts


def measure_capture(
    capture: ReferenceCapture, model: Model, attacks: Sequence[ReferenceCapture], refits_flows: bool
) -> Counter[str]:
    """With `refits_flows`, the first half goes through `teach`, which also fits the bundled flow model to it."""
    frames = read_frames(capture.path)
    second_half = frames[len(frames) // 2 :]
    with TemporaryDirectory() as directory:
        path = Path(directory, "first.pcapng")
        subprocess.run(["editcap", "-r", capture.path, path, f"1-{len(frames) // 2}"], check=True)
        models = {"without": model} | teach_baseline(open_source(path), model)
        if refits_flows:
            models["with"] = teach(path, Path(directory, "model"), label=BENIGN).model
    counts = Counter({f"false {name}": len(analyze_frames(second_half, each)[0]) for name, each in models.items()})
    for attack in attacks:
        merged = concatenate_frames(
            [second_half, shift_frames(read_frames(attack.path), second_half.records["time"][0])]
        )
        merged = Frames(merged.data, merged.records[np.argsort(merged.records["time"], kind="stable")])
        counts["merged attacks"] += 1
        for name in "without", "with":
            counts[f"merged attacks found {name}"] += count_found([attack], analyze_frames(merged, models[name])[0])
    return counts


def list_long_captures(captures: Sequence[ReferenceCapture]) -> Iterator[ReferenceCapture]:
    """nDPI's files are left out: the long ones join short recordings."""
    for capture in captures:
        if capture.label == BENIGN and not capture.group.startswith("ndpi/"):
            times = read_frames(capture.path).records["time"]
            if len(times) >= MIN_PACKETS and min(map(np.ptp, np.array_split(times, 2))) >= MIN_HALF_DURATION:
                yield capture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", type=Path)
    parser.add_argument("--offsets", type=float, nargs="+", default=[0, 3])
    parser.add_argument("--attacks", type=int, default=ATTACKS_PER_CAPTURE, help="merged into each capture")
    parser.add_argument("--development", action="store_true", help="leave out the test split")
    options = parser.parse_args()
    captures = [each for each in read_reference_captures() if not (options.development and each.is_test)]
    attacks = [each for each in captures if each.label != BENIGN and each.path.stat().st_size <= MAX_ATTACK_BYTES]
    sources = [*list_long_captures(captures), *read_reference_log_sets()]
    for offset in options.offsets:
        totals, remaining_attacks = Counter[str](), cycle(np.random.default_rng(0).permutation(len(attacks)))
        for source in sources:
            with use_held_out_models(options.held_out, source.fold) as model:
                channel_model = ChannelModel.load()
                lowered = replace(channel_model, threshold=channel_model.threshold - offset)
                with patch.object(ChannelModel, "load", return_value=lowered):
                    if isinstance(source, ReferenceLogSet):
                        counts = measure_logs(source, model)
                    else:
                        chosen = [attacks[index] for index in islice(remaining_attacks, options.attacks)]
                        counts = measure_capture(source, model, chosen, not (offset or options.held_out))
            print(f"  {source.path.name}: {dict(+counts)}", flush=True)
            totals.update(counts)
        print(f"threshold lowered by {offset}, {len(sources)} inputs: {dict(sorted(totals.items()))}", flush=True)


if __name__ == "__main__":
    main()
