"""Request text from two grammars, which augments the real requests that the web attack model is trained on.

In a grammar, `[name]` starts a rule. Its alternatives are the words on that line and each line below it. `«name»`
expands a rule or one of `TextGenerator`'s terminals.
"""

import base64
import random
import re
import string
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote_to_bytes

from pcaps.protocols.words import WORDS

_REFERENCE = re.compile(r"«(\w+)»")
_RULE_START = re.compile(r"\[(\w+)\](?: (.*))?")
_DISTINCT_WORDS = {"whoami", "ipconfig", "ifconfig", "uname", "netstat", "tasklist", "phpinfo", "jndi", "waitfor"}


def read_grammar(name: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = defaultdict(list)
    alternatives: list[str] = []
    for line in Path(__file__).with_name(f"{name}.grammar").read_text("utf-8").splitlines():
        if match := _RULE_START.fullmatch(line):
            alternatives = rules[match[1]]
            alternatives += (match[2] or "").split()
        elif line and not line.startswith("# "):
            alternatives.append(line)
    return dict(rules)


class TextGenerator:
    """`keywords` are the words of the attack grammar. The terminal `k` is one of them, used innocently."""

    def __init__(self, seed: int) -> None:
        self._random = source = random.Random(seed)
        attack_rules = read_grammar("attacks")
        self.rules = attack_rules | read_grammar("benign")
        literals = _REFERENCE.sub(" ", " ".join(line for lines in attack_rules.values() for line in lines))
        self.keywords = sorted(set(re.findall(r"\w*[a-z_]\w*", re.sub("%[0-9a-f]{2}", " ", literals.lower()))))
        english_keywords = [word for word in self.keywords if word.isalpha() and len(word) <= 8]
        english_keywords = [word for word in english_keywords if word not in _DISTINCT_WORDS]
        self._terminals = {
            "none": lambda: "",
            "space": lambda: " ",
            "text": lambda: "«text»",
            "n": lambda: str(source.randrange(10 ** source.randint(1, 4))),
            "w": lambda: source.choice(english_keywords if source.random() < 0.08 else WORDS),
            "k": lambda: source.choice(english_keywords if source.random() < 0.7 else WORDS),
            "symbol": lambda: source.choice(string.punctuation),
            "hex": lambda: source.randbytes(8).hex(),
            "base64": lambda: base64.b64encode(source.randbytes(source.randint(6, 40))).decode(),
            "binary": lambda: "".join(f"%{byte:02x}" for byte in (0, *source.randbytes(source.randint(0, 6)), 1)),
        }

    def expand_rule(self, name: str) -> str:
        if name in self._terminals:
            return self._terminals[name]()
        return _REFERENCE.sub(lambda match: self.expand_rule(match[1]), self._random.choice(self.rules[name]))

    def generate_text(self, rule_name: str) -> bytes:
        """Return an expansion of `rule_name` as a path, or inside a URI, form, JSON or XML document, or header."""
        text = self.expand_rule(rule_name)
        if rule_name == "sql" and self._random.random() < 0.1:
            text = text.replace(" ", "/**/")
        is_path = text.startswith("/") and (rule_name == "probe" or self._random.random() < 0.5)
        return unquote_to_bytes(text) if is_path else self.embed_value(unquote_to_bytes(text))

    def embed_value(self, value: bytes) -> bytes:
        return self.expand_rule("context").encode().replace("«text»".encode(), value)
