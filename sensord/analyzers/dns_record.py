"""The declaration of the DNS record, and the names of its numbers."""

from sensord.analyzers.schema import Column, Labels, RecordType
from sensord.capture.records import TCP, UDP

UNICAST, MDNS, LLMNR, NBNS = range(4)
A, NS, CNAME, SOA, PTR, MX, TXT, AAAA, NB, SRV, DNAME, DS, RRSIG, NSEC, DNSKEY, SPF, ANY = (
    1, 2, 5, 6, 12, 15, 16, 28, 32, 33, 39, 43, 46, 47, 48, 99, 255,
)  # fmt: skip
UPDATE = 5  # opcode
NETBIOS = 1 << 16  # added to a type or an opcode that has its NBNS meaning

# fmt: off
TYPE_NAMES = dict(enumerate((
    "A", "NS", "MD", "MF", "CNAME", "SOA", "MB", "MG", "MR", "NULL", "WKS", "PTR", "HINFO", "MINFO", "MX", "TXT", "RP",
    "AFSDB", "X25", "ISDN", "RT", "NSAP", "NSAP-PTR", "SIG", "KEY", "PX", "GPOS", "AAAA", "LOC", "NXT", "EID", "NIMLOC",
    "SRV", "ATMA", "NAPTR", "KX", "CERT", "A6", "DNAME", "SINK", "OPT", "APL", "DS", "SSHFP", "IPSECKEY", "RRSIG",
    "NSEC", "DNSKEY", "DHCID", "NSEC3", "NSEC3PARAM", "TLSA", "SMIMEA",
), 1)) | {
    55: "HIP", 59: "CDS", 60: "CDNSKEY", 61: "OPENPGPKEY", 62: "CSYNC", 63: "ZONEMD", 64: "SVCB", 65: "HTTPS",
    99: "SPF", 249: "TKEY", 250: "TSIG", 251: "IXFR", 252: "AXFR", 253: "MAILB", 254: "MAILA", 255: "*", 256: "URI",
    257: "CAA", 32768: "TA", 32769: "DLV", NETBIOS + NB: "NB", NETBIOS + SRV: "NBSTAT",
}
_CLASS_NAMES = {1: "C_INTERNET", 2: "C_CSNET", 3: "C_CHAOS", 4: "C_HESIOD", 254: "C_NONE", 255: "C_ANY"}
_RCODE_NAMES = dict(enumerate((
    "NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED", "YXDOMAIN", "YXRRSET", "NXRRSET", "NOTAUTH",
    "NOTZONE",
)))
_OPCODE_NAMES = {0: "query", 1: "iquery", 2: "server-status", 4: "notify", 5: "dynamic-update", 6: "dso"} | {
    NETBIOS + opcode: f"netbios-{name}"
    for opcode, name in {0: "query", 5: "registration", 6: "release", 7: "wack", 8: "refresh", 9: "refresh",
                         15: "multi-homed-registration"}.items()
}
# fmt: on

DNS = RecordType(
    "dns",
    [
        Column("proto", "enum", labels=Labels("ip_protocol", {TCP: "tcp", UDP: "udp"})),
        Column("trans_id", "count"),
        Column("rtt", "interval"),
        Column("query", "string"),
        Column("qclass", "count"),
        Column("qclass_name", "string", labels=Labels("qclass", _CLASS_NAMES, "qclass-{}")),
        Column("qtype", "count"),
        Column("qtype_name", "string", labels=Labels("qtype_key", TYPE_NAMES, "query-{}")),
        Column("rcode", "count"),
        Column("rcode_name", "string", labels=Labels("rcode", _RCODE_NAMES)),
        *(Column(flag, "bool") for flag in ("AA", "TC", "RD", "RA")),
        Column("Z", "count"),
        Column("answers", "vector[string]"),
        Column("TTLs", "vector[interval]"),
        Column("rejected", "bool"),
        Column("opcode", "count"),
        Column("opcode_name", "string", labels=Labels("opcode_key", _OPCODE_NAMES)),
        Column("variant", "count", is_logged=False),  # UNICAST, MDNS, LLMNR or NBNS
        Column("netbios_suffix", "count", is_logged=False),  # the 16th byte of an NBNS name
        Column("is_group_name", "bool", is_logged=False),  # in an NBNS registration: a workgroup or a domain
        Column("query_bytes", "count", is_logged=False),  # of the message; missing if it was not seen
        Column("response_bytes", "count", is_logged=False),
        Column("answer_count", "count", is_logged=False),
        Column("min_ttl", "count", is_logged=False),  # in seconds
        *(Column(name, "count", is_logged=False) for name in ("ip_protocol", "qtype_key", "opcode_key")),
    ],
)
