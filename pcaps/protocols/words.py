"""Generators of realistic names, paths and text."""

from pcaps.wire.random_source import BASE32, BASE36, BASE64, DIGITS, HEX, LETTERS, RandomSource


def split_words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


WORDS = split_words("""
    account air alpha amber analytics app atlas auto bank base beacon best bike blog blue board book box bridge bright
    build cable camp car care cart cast central chat city clear click cloud club code coffee connect core craft daily
    data deal design desk digital direct drive eagle earth east easy edge energy event express farm fast field file
    finance first fit flow food forest forum fresh game garden global gold green grid group guide harbor health home
    hotel house hub idea image insight jet job key kitchen lab lake land learn life light line link live local logic
    mail map market media meet metric micro mobile money motor mountain movie music nation net news next north note
    ocean office online open order page paper park pay people photo pixel place plan play point port post power press
    prime print project quick radio report review river road rock safe school search secure service share shop signal
    silver site sky smart social soft solar sound source space sport star station stone store stream street studio
    summit sun support sync system team tech ticket time tool town track trade travel tree trust union update valley
    video view vision watch water wave weather web west wiki wind wire work world zone
""")
SERVICES = split_words("""
    www www www www api cdn static img mail login auth m app assets media ads ssl update download telemetry accounts
    fonts events push ocsp crl time clients4 s3 v10 edge-chat gateway config safebrowsing connectivitycheck autodiscover
""")
SUFFIXES = split_words("com com com com com com com net net org io de co.uk fr ru cn jp com.br nl it edu tv me co info")
REGIONS = split_words("us-east-1 us-west-2 eu-central-1 eu-west-1 ap-southeast-2 westeurope eastus2 fra3 ams1 lhr25")
ACCOUNTS = split_words(
    "root admin administrator user test guest oracle postgres ubuntu pi support backup ftp deploy git sa"
)


def generate_brand(rng: RandomSource) -> str:
    if rng.bernoulli(0.2):
        return "".join(rng.choice("bcdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 4)))
    if rng.bernoulli(0.12):
        return rng.random_text(LETTERS, rng.randint(2, 4)) + rng.choose_one("", "", "cdn", "img", "static", "24")
    return rng.choose_one("", "", "", "-").join(rng.sample(WORDS, rng.choose_one(1, 2, 2, 2, 3)))


def generate_domain(rng: RandomSource) -> str:
    return f"{generate_brand(rng)}.{rng.choice(SUFFIXES)}"


def generate_hostname(rng: RandomSource) -> str:
    return generate_domain(rng) if rng.bernoulli(0.15) else f"{rng.choice(SERVICES)}.{generate_domain(rng)}"


def generate_cdn_name(rng: RandomSource) -> str:
    """Return a benign name with long, high-entropy labels."""
    region, word = rng.choice(REGIONS), rng.choice(WORDS)
    labels = rng.choose_one(
        f"d{rng.random_text(BASE36, 13)}",
        f"e{rng.random_text(DIGITS, 4)}.dsc{rng.random_text(LETTERS, 1)}",
        f"rr{rng.randint(1, 8)}---sn-{rng.random_text(BASE36, 8)}",
        f"{word}-prod-{rng.random_text(DIGITS, 10)}.{region}.elb",
        f"{rng.random_text(HEX, 32)}.safeframe",
        f"{rng.random_text(BASE32, 14)}-ats.iot.{region}",
        f"{generate_uuid(rng)}.{word}",
        f"{rng.random_text(BASE32, rng.randint(20, 40))}-{rng.random_text(BASE36, 9)}-{word}.s",
        f"{generate_hostname(rng)}.cdn",
    )
    return f"{labels}.{rng.choice(WORDS[:12])}{rng.choose_one('edge', 'cdn', 'cloud')}.{rng.choose_one('net', 'com')}"


def generate_uuid(rng: RandomSource) -> str:
    return "-".join(rng.random_text(HEX, length) for length in (8, 4, 4, 4, 12))


def generate_user(rng: RandomSource) -> str:
    return rng.choice(ACCOUNTS) if rng.bernoulli(0.4) else rng.choice(LETTERS) + rng.choice(WORDS)


def generate_password(rng: RandomSource) -> str:
    return rng.choice(WORDS) + rng.choose_one("", "1", "123", "!", rng.random_text(DIGITS, 4))


def generate_machine_name(rng: RandomSource) -> str:
    return rng.choose_one(
        "DESKTOP-" + rng.random_text(BASE36, 7), f"{rng.choice(WORDS)}{rng.randint(1, 40):02}"
    ).upper()


def generate_text(rng: RandomSource, size: int, pattern: str = "{} {} ") -> bytes:
    """Return `size` bytes of text, from a `pattern` with two placeholders for words."""
    sample = "".join(pattern.format(*rng.choices(WORDS, k=2)) for _ in range(min(24, size // 8 + 1))).encode()
    return (sample * (size // len(sample) + 1))[:size]


def generate_json(rng: RandomSource, size: int) -> bytes:
    members = generate_text(rng, size, '"{}":"{}",').rpartition(b",")[0]
    return b"{" + members + b"," * bool(members) + f'"id":{rng.log_uniform_int(1, 10**7)}}}'.encode()


def generate_page_path(rng: RandomSource) -> str:
    path = "/" + "/".join(rng.sample(WORDS, rng.randint(0, 3)))
    query = rng.choose_one(
        *[""] * 4,
        f"?id={rng.log_uniform_int(1, 99999)}",
        f"?q={'+'.join(rng.sample(WORDS, 2))}&page={rng.log_uniform_int(1, 20)}&order=desc",
        f"?utm_source={rng.choice(WORDS)}&token={rng.random_text(BASE64, rng.log_uniform_int(16, 160))}",
        f"?redirect=https%3A%2F%2F{generate_hostname(rng)}%2F{rng.choice(WORDS)}%3Flang%3Den",
    )
    return path + (rng.choose_one("", "", "/", ".html", ".php", ".aspx") if len(path) > 1 else "") + query


def generate_script_path(rng: RandomSource) -> str:
    return (
        "/" + "/".join(rng.sample(WORDS, rng.randint(1, 3))) + rng.choose_one(".php", ".php", ".aspx", ".jsp", "/", "")
    )


def generate_asset_path(rng: RandomSource) -> str:
    directory = rng.choose_one("static", "assets", "img", "js", "wp-content/uploads", "media")
    version = rng.choose_one("", "", ".min", "." + rng.random_text(HEX, 8))
    return (
        f"/{directory}/{rng.choice(WORDS)}{version}.{rng.choose_one('js', 'css', 'png', 'jpg', 'woff2', 'webp', 'ico')}"
    )
