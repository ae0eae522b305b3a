"""Benign DNS traffic with a high volume or unusual names."""

from pcaps.protocols import dns, words
from pcaps.scenarios import register_benign
from pcaps.wire.capture_builder import CaptureBuilder
from pcaps.wire.datagrams import UdpFlow
from pcaps.wire.hosts import Host
from pcaps.wire.random_source import BASE32, BASE36, DIGITS, HEX, LETTERS, RandomSource


def choose_query(rng: RandomSource) -> tuple[str, int, int]:
    """Return a typical query name, its record type and the response code."""
    draw = rng.random()
    if draw < 0.86:
        name = words.generate_hostname(rng) if draw < 0.68 else words.generate_cdn_name(rng)
        return (
            name,
            rng.choose_one(dns.A, dns.A, dns.A, dns.AAAA, dns.AAAA, dns.HTTPS),
            dns.NXDOMAIN * rng.bernoulli(0.02),
        )
    if draw < 0.92:
        return generate_reverse_name(rng, rng.bernoulli(0.15)), dns.PTR, dns.NXDOMAIN * rng.bernoulli(0.4)
    if draw < 0.96:
        return (
            f"{rng.choose_one('wpad', 'isatap', words.generate_hostname(rng))}.{rng.choose_one('lan', 'home', 'corp')}",
            dns.A,
            dns.NXDOMAIN,
        )
    return (
        words.generate_domain(rng),
        rng.choose_one(dns.MX, dns.TXT, dns.NS, dns.SRV),
        dns.SERVFAIL * rng.bernoulli(0.1),
    )


def generate_reverse_name(rng: RandomSource, ipv6: bool) -> str:
    if ipv6:
        return ".".join(rng.random_bytes(12).hex()) + ".8.b.d.0.1.0.0.2.ip6.arpa"
    return f"{rng.randrange(256)}.{rng.randrange(256)}.18.198.in-addr.arpa"


@register_benign("resolver", 10, (10, 600), max_packets=20_000)
def generate_resolver(builder: CaptureBuilder, host: Host) -> None:
    """A recursive resolver serves the site, and queries a forwarder or the authoritative servers."""
    rng = builder.rng
    clients = [builder.network.create_internal_host() for _ in range(rng.log_uniform_int(3, 200))]
    upstream = [builder.network.create_external_host() for _ in range(rng.choose_one(1, 2, 300))]
    for time in builder.iter_poisson_times(rng.log_uniform(0.001, 0.2)):
        name, kind, code = choose_query(rng)
        dns.send_query(builder, host, name, time, kind, code, UdpFlow(builder, rng.choice(clients), host, 53))
        if rng.bernoulli(0.5):
            query_upstream(builder, host, rng.choice(upstream), time + 0.0002, (name, kind, code))


def query_upstream(builder: CaptureBuilder, host: Host, server: Host, time: float, query: tuple[str, int, int]) -> None:
    rng, (name, kind, code) = builder.rng, query
    if host.v4[3] % 3 == 0:  # 0x20 encoding, against spoofed responses
        name = "".join(rng.choose_one(letter, letter.upper()) for letter in name)
    request = dns.build_query(rng.getrandbits(16), name, kind, edns=True)
    records = [] if code else list(dns.generate_records(rng, kind))
    if records and rng.bernoulli(0.25):
        records += [(dns.RRSIG, dns.build_rrsig(rng, name))] * rng.randint(1, 3)
    UdpFlow(builder, host, server, 53).exchange_messages(
        time, request, dns.build_response(request, records, code) if rng.bernoulli(0.98) else None
    )


@register_benign("forwarder", 8, (10, 3600))
def generate_forwarder(builder: CaptureBuilder, host: Host) -> None:
    """A home router or a busy client, optionally on one socket and optionally with an unreachable resolver."""
    rng = builder.rng
    socket = UdpFlow(builder, host, builder.network.resolver, 53) if rng.bernoulli(0.4) else None
    down = rng.bernoulli(0.2)
    frequent_queries = [choose_query(rng) for _ in range(rng.log_uniform_int(2, 60))]
    repeats = rng.random()
    for time in builder.iter_poisson_times(rng.log_uniform(0.03, 10)):
        name, kind, code = rng.choice(frequent_queries) if rng.bernoulli(repeats) else choose_query(rng)
        if down:
            request = dns.build_query(rng.getrandbits(16), name, kind)
            retry = UdpFlow(builder, host, builder.network.resolver, 53)
            for delay in (0, 1, 2, 4):
                retry.send_request(time + delay, request)
            continue
        dns.send_query(builder, host, name, time, kind, code, socket)
        for _ in range(3 * rng.bernoulli(0.004)):  # a browser checks whether failed look-ups are hijacked
            dns.send_query(
                builder, host, rng.random_text(LETTERS, rng.randint(7, 15)) + ".lan", time, code=dns.NXDOMAIN
            )


@register_benign("reverse_look_ups", 4, (5, 600))
def generate_reverse_look_ups(builder: CaptureBuilder, host: Host) -> None:
    """A log analyser resolves client addresses to names."""
    rng, ipv6_ratio = builder.rng, builder.rng.choose_one(0, 0.1, 0.6)
    for time in builder.iter_poisson_times(rng.log_uniform(0.02, 1)):
        dns.send_query(
            builder,
            host,
            generate_reverse_name(rng, rng.bernoulli(ipv6_ratio)),
            time,
            dns.PTR,
            dns.NXDOMAIN * rng.bernoulli(0.4),
        )


@register_benign("authoritative_server", 4, (5, 600))
def generate_authoritative_server(builder: CaptureBuilder, host: Host) -> None:
    rng, zone = builder.rng, words.generate_domain(builder.rng)
    for time in builder.iter_poisson_times(rng.log_uniform(0.005, 1)):
        kind = rng.choose_one(dns.A, dns.A, dns.AAAA, dns.MX, dns.TXT, dns.NS)
        query = f"{rng.choice(words.SERVICES)}.{zone}", kind, dns.NXDOMAIN * rng.bernoulli(0.1)
        query_upstream(builder, builder.network.get_external_host(rng.log_uniform_int(1, 900) * 7), host, time, query)


@register_benign("names_of_one_domain", 10, (20, 1800), max_packets=1500)
def generate_names_of_one_domain(builder: CaptureBuilder, host: Host) -> None:
    """Many distinct names under one domain, as video caches, cloud hosts and blog hosts have."""
    rng, zone, word = builder.rng, words.generate_domain(builder.rng), builder.rng.choice(words.WORDS)
    label = rng.choose_one(
        lambda: f"rr{rng.randint(1, 9)}---sn-{rng.random_text(BASE36, 8)}",
        lambda: f"d{rng.random_text(BASE36, 13)}",
        lambda: f"{word}-{'-'.join(rng.random_text(DIGITS, length) for length in (3, 2, 3))}.{words.REGIONS[0]}",
        lambda: f"{words.generate_brand(rng)}.{word}",
        lambda: f"{rng.random_text(HEX, 8)}.{word}",
    )
    kinds = rng.choose_one((dns.A,), (dns.A, dns.AAAA), (dns.A, dns.AAAA, dns.HTTPS))
    for time in builder.iter_poisson_times(rng.log_uniform(0.5, 20)):
        name = f"{label()}.{zone}"
        for kind in kinds:
            dns.send_query(builder, host, name, time, kind)


def _query_list(builder: CaptureBuilder, host: Host, name: str, time: float, kind: int, is_listed: bool) -> None:
    """Query a DNS list (RFC 5782): a listed entry has an address in 127.0.0.0/8 and a text, and others do not exist."""
    rng = builder.rng
    request = dns.build_query(rng.getrandbits(16), name, kind)
    data = bytes([127, 0, rng.randrange(4), rng.randint(2, 12)]) if kind == dns.A else dns.encode_txt(b"listed")
    response = dns.build_response(request, [(kind, data)] * is_listed, 0 if is_listed else dns.NXDOMAIN)
    UdpFlow(builder, host, builder.network.resolver, 53).exchange_messages(time, request, response)


@register_benign("blocklists", 16, (60, 3600), max_packets=4000)
def generate_blocklist_queries(builder: CaptureBuilder, host: Host) -> None:
    """A mail server checks each sender's address and domain against lists, and fetches its SPF and DKIM records."""
    rng = builder.rng
    zones = [f"{rng.choice(words.WORDS)}.{words.generate_domain(rng)}" for _ in range(rng.randint(1, 6))]
    listed_ratio, ipv6_ratio = rng.log_uniform(0.01, 0.5), rng.choose_one(0, 0, 0.3)
    checks_domains = rng.bernoulli(0.5)
    for time in builder.iter_poisson_times(rng.log_uniform(0.1, 20)):
        address = generate_reverse_name(rng, rng.bernoulli(ipv6_ratio)).rsplit(".", 2)[0]
        domain = words.generate_domain(rng)
        for zone in zones:
            entry = domain if checks_domains and zone == zones[0] else address
            is_listed = rng.bernoulli(listed_ratio)
            for kind in (dns.A, dns.TXT)[: 1 + is_listed]:
                _query_list(builder, host, f"{entry}.{zone}", time, kind, is_listed)
        for prefix in ("", "_dmarc.", f"{rng.choice(words.WORDS)}._domainkey.") * checks_domains:
            dns.send_query(builder, host, prefix + domain, time, dns.TXT, dns.NXDOMAIN * rng.bernoulli(0.2))


@register_benign("file_reputation", 16, (60, 3600), max_packets=1500)
def generate_reputation_queries(builder: CaptureBuilder, host: Host) -> None:
    """An antivirus program looks up the digests of files."""
    rng = builder.rng
    zone = f"{rng.choice(words.WORDS)}.{words.generate_domain(rng)}"
    alphabet, length = rng.choose_one((HEX, 32), (HEX, 40), (BASE32, 26), (BASE32, 32), (BASE32, 52))
    attribute_count, listed_ratio = rng.choose_one(0, 0, 2, 5), rng.uniform(0.05, 0.9)
    for time in builder.iter_poisson_times(rng.log_uniform(0.2, 30)):
        attributes = [rng.random_text(HEX, rng.randint(1, 6)) for _ in range(attribute_count)]
        name = ".".join([*attributes, rng.random_text(alphabet, length), zone])
        _query_list(builder, host, name, time, dns.A, rng.bernoulli(listed_ratio))
