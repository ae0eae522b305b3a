"""The generator's only source of randomness, so that a seed reproduces a capture byte for byte."""

import math
import random

LETTERS = "abcdefghijklmnopqrstuvwxyz"
DIGITS = "0123456789"
HEX = "0123456789abcdef"
BASE32 = LETTERS + "234567"
BASE36 = LETTERS + DIGITS
BASE62 = BASE36 + LETTERS.upper()
BASE64 = BASE62 + "-_"


class RandomSource(random.Random):
    def log_uniform(self, low: float, high: float) -> float:
        """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
        return low * math.exp(self.random() * math.log(high / low))

    def log_uniform_int(self, low: int, high: int) -> int:
        """Return a log-uniform integer between `low` and `high`, inclusive."""
        return min(high, int(self.log_uniform(low, high + 1)))

    def bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def choose_one[T](self, *options: T) -> T:
        return options[int(self.random() * len(options))]

    def add_jitter(self, value: float, fraction: float) -> float:
        return value * (1 + fraction * (2 * self.random() - 1))

    def random_text(self, alphabet: str, length: int) -> str:
        return "".join(self.choices(alphabet, k=length))

    def random_bytes(self, low: int, high: int = 0) -> bytes:
        """Return `low` random bytes or, if `high` is given, a log-uniform count between `low` and `high`."""
        return self.randbytes(self.log_uniform_int(low, high) if high else low)
