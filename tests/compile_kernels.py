"""Fill the kernel cache before pytest's workers start, so that they do not all compile the same kernels.

The two functions run in parallel, and start with different kernels.
"""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import sensord
from sensord.analyzers.warmup import load_analyzer_kernels
from sensord.config import Limits

DEMO = Path(__file__).parents[1] / "pcaps/demo.pcap"


def compile_analysis_kernels():
    with TemporaryDirectory() as name:
        sensord.analyze(DEMO, Path(name))
        sensord.analyze([Path(name, log_name) for log_name in ("conn.log", "dns.log")])


def compile_analyzer_and_inference_kernels():
    load_analyzer_kernels(Limits())
    with TemporaryDirectory() as name:
        path = Path(name, "messages.jsonl")
        messages = (b"GET %d\r\n" % index for index in range(40))
        path.write_text("".join(f'{{"hex": "{each.hex()}", "to_server": true, "flow": 0}}\n' for each in messages))
        sensord.infer_protocols(path)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        for future in [pool.submit(compile_analysis_kernels), pool.submit(compile_analyzer_and_inference_kernels)]:
            future.result()
