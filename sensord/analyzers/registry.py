"""All analyzers and record types. Where signatures overlap, the earlier analyzer is tried first."""

from sensord.analyzers import dhcp, dnp3, dns, ftp, http, link, mailbox, modbus, quic, s7comm, smtp, ssh, tls
from sensord.analyzers.analyzer import Analyzer
from sensord.analyzers.schema import RecordType
from sensord.analyzers.windows import dce_rpc, kerberos, netbios, smb

ANALYZERS: tuple[Analyzer, ...] = (
    quic.ANALYZER,  # before tls: the postprocessor of ssl must run after QUIC's rows are added
    tls.ANALYZER,
    smb.ANALYZER,
    dce_rpc.ANALYZER,
    kerberos.ANALYZER,
    ssh.ANALYZER,
    smtp.ANALYZER,
    ftp.ANALYZER,
    mailbox.ANALYZER,
    dhcp.ANALYZER,
    netbios.ANALYZER,
    s7comm.ANALYZER,
    dnp3.ANALYZER,
    modbus.ANALYZER,
    http.ANALYZER,  # after the other text protocols: it accepts any upper-case method
    dns.ANALYZER,  # last: on its ports it accepts almost any header
)

RECORD_TYPES: dict[str, RecordType] = {
    record_type.path: record_type
    for analyzer in ANALYZERS
    for record_type in analyzer.record_types
    if not record_type.is_internal
} | {record_type.path: record_type for record_type in link.LINK_RECORD_TYPES}
