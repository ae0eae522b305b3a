"""Synthetic text protocols. Commands and headers are labelled by the conventions of the core set."""

import base64
import random

from benchmarks.protocols_synthetic import Keyword, build_row, choose_weighted, generate_value, generate_word

STYLES = {"commands": 4, "coded replies": 2, "headers": 2, "records": 3, "pairs": 2, "json": 1.5, "xml": 0.7}


class SyntheticTextProtocol:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.style = style = choose_weighted(rng, STYLES)
        self.separator, self.line_end = b" ", rng.choice([b"\r\n", b"\r\n", b"\n"])
        if style in ("records", "pairs"):
            self.separator = bytes([rng.choice(b",,;;||:\t#~^*&$!@" + bytes([rng.randrange(1, 32) | 16]))])
            self.line_end = rng.choice([b"\r\n", b"\n", b"\r", b"", b"", b"\0", b"\3", b"#", b";"])
            if style == "records" and rng.random() < 0.25:
                word = generate_word(rng).encode()
                self.separator = rng.choice([self.separator * 2, self.separator + b" ", b"[" + word + b"]"])
            elif style == "pairs" and rng.random() < 0.4:
                self.separator = rng.choice([b" ", b" ", b"\n", b"; "])
        self.assignment = rng.choice([b"=", b"=", b"=", b":"]) if self.separator != b":" else b"="
        self.spacing = rng.choice([b"", b"", b" "])
        self.change_case = rng.choice([str.upper] * 4 + [str.lower, str.lower, str.capitalize])
        self.sigil = rng.choice([""] * 8 + ["$", "!", "@", "+", "*", "/"])
        self.version = Keyword(f"{generate_word(rng).upper()[:5]}/{rng.randint(1, 2)}.{rng.randint(0, 1)}".encode())
        self.prefix_style = rng.choice([None] * 6 + ["tag", "preamble", "device", "length"])
        self.names = [(self._generate_name(), self._define_value()) for _ in range(12)]
        self.commands = [self._define_command(index % 3 != 1) for index in range(rng.randint(2, 12))]
        self.command_weights = [rng.random() ** 2 + 0.05 for _ in self.commands]

    def _generate_name(self):
        words = [generate_word(self.rng) for _ in range(self.rng.choice([1, 1, 2]))]
        return Keyword(("-".join(words).title() if self.style == "headers" else "_".join(words)).encode())

    def _define_value(self):
        """Return a function that returns a value: a constant, one of a few, or a new one."""
        rng, kind = self.rng, self.rng.choice([*range(10), 2, 2, 3, 10, 11])

        def generate_bytes():
            if kind == 10:
                return base64.b64encode(rng.randbytes(rng.randint(4, 30)))
            if kind == 11:
                return b"%02d:%02d:%02d" % (rng.randrange(24), rng.randrange(60), rng.randrange(60))
            return generate_value(rng, kind).encode()

        pool = [generate_bytes() for _ in range(rng.choice([0, 0, 0, 1, 1, 3, 6]))]
        return lambda: (rng.choice(pool) if pool else generate_bytes()).replace(self.separator, b"_")

    def _define_sentence(self):
        rng = self.rng
        words = [generate_word(rng).encode() for _ in range(rng.randint(1, 7))]
        get_value, index = self._define_value(), rng.randrange(2 * len(words))
        change_case, end = rng.choice([bytes, bytes.capitalize, bytes.capitalize]), rng.choice([b"", b"", b"."])
        return lambda: change_case(b" ".join([*words[:index], get_value(), *words[index:]][: len(words)])) + end

    def _define_command(self, to_server):
        rng = self.rng
        key = self.sigil + self.change_case(generate_word(rng))
        counts = [1, 2, 3, 4, 6, 9] if self.style == "records" else [0, 1, 1, 2, 3, 4]
        arguments = [self._define_value() for _ in range(rng.choice(counts))]
        if not to_server and self.style in ("coded replies", "headers"):
            key, arguments = str(rng.choice([200, 200, 220, 250, 331, rng.randrange(100, 600)])), []
        if (key.isdigit() and self.style != "records") or rng.random() < 0.12:
            sentences = [self._define_sentence() for _ in range(rng.choice([1, 3, 8]))]
            arguments.append(lambda: rng.choice(sentences)())
        return to_server, Keyword(key.encode()), arguments, rng.sample(self.names, rng.randint(1, 6))

    def _generate_json(self, members, depth=0):
        fields = [b"{"]
        for index, (name, get_value) in enumerate(members):
            fields += [b"," + self.spacing] * bool(index) + [Keyword(b'"' + name + b'"'), b":" + self.spacing]
            if len(name) % 5 == 0 and not depth:
                fields += self._generate_json(self.names[: 1 + len(name) % 3], depth + 1)
            else:
                fields.append(value if (value := get_value()).isdigit() else b'"' + value + b'"')
        return [*fields, b"}"]

    def _generate_xml(self, key, members):
        fields = [b"<" + key + b">"]
        for name, get_value in members:
            if len(name) % 3:
                fields += [b"<" + name + b">", get_value(), b"</" + name + b">"]
            else:
                fields += [b"<" + name + b" ", key.lower() + b'="' + get_value() + b'"', b"/>"]
        return [*fields, b"</" + key + b">"]

    def _generate_list(self, separator):
        """Return `name=value` items between `separator`. Inside a value, each item is one field."""
        names = self.rng.sample(self.names, self.rng.randint(2, 5))
        items = [
            name.lower()[: self.rng.randint(1, 9)] + b"=" + self._join_values(get_value) for name, get_value in names
        ]
        return [field for item in items for field in (separator, item)][1:]

    def _join_values(self, get_value):
        delimiter = self.rng.choice([b",", b".", b"|", b"%2C", b":", b"_"])
        return delimiter.join(get_value() for _ in range(self.rng.choice([1, 1, 1, 2, 4])))

    def _generate_headers(self, members):
        fields = []
        for name, get_value in members:
            if len(name) % 5 == 0:
                fields += [name, b": ", *self._generate_list(b"; "), self.line_end]
            else:
                delimiter = [b" ", b", ", b",", b"/"][len(name) % 4]
                fields += [name, b": " + delimiter.join(get_value() for _ in range(1 + len(name) % 3)) + self.line_end]
        return [*fields, self.line_end]

    def _generate_fields(self, step, to_server, key, arguments, members):
        if self.style == "json":
            return [*self._generate_json([(self.names[0][0], lambda: key), *members]), self.line_end[1:]]
        if self.style == "xml":
            return self._generate_xml(key, members)
        words = [[key], *([get_value()] for get_value in arguments)]
        if self.style == "pairs":
            words[len(self.version) % 2 :] = [[name, self.assignment, get_value()] for name, get_value in members]
        if self.style == "headers":
            if to_server and len(key) % 2:
                words[1:] = [[b"/" + self._join_values(members[0][1]) + b"?", *self._generate_list(b"&")]]
            words.insert(len(words) * to_server, [self.version])
        elif self.prefix_style:
            prefixes = {"tag": b"a%03d" % step, "preamble": Keyword(self.version[:-4]), "length": b"%d" % len(words)}
            words.insert(0, [prefixes.get(self.prefix_style, self.version[:-4].lower() + b"%d" % (step % 4))])
        fields = [*[field for word in words for field in (self.separator, *word)][1:], self.line_end]
        if self.style == "coded replies" and key.isdigit() and len(members) > 4 and not self.prefix_style:
            continued = [(b"-", name + b" " + get_value(), self.line_end, bytes(key)) for name, get_value in members]
            fields[1:1] = [field for line in continued for field in line]
        return fields + (self._generate_headers(members) if self.style == "headers" else [])

    def generate_rows(self, message_count):
        commands = self.rng.choices(self.commands, self.command_weights, k=message_count)
        return [
            build_row(self._generate_fields(step, *command), command[0], step // 10, command[1].decode())
            for step, command in enumerate(commands)
        ]
