"""The protocols that are extracted from the reference captures, and their keyword fields. This is model-labelled.

A key is tshark's name of a protocol. Its value lists the fields that give a message's type, then `|` and the other
keyword fields (magic numbers and record tags). An empty value means that the keywords are not labelled.
"""

TEXT_PROTOCOLS = {"http", "ftp", "smtp", "imap", "ssdp", "fix", "irc", "megaco", "mgcp", "pop", "rtsp", "sip"}
TEXT_PROTOCOLS |= {"syslog", "db-lsp-disc", "git", "sdp", "xmpp"}

# The 18 of the 41 scored additional protocols whose names have the lowest SHA-256: a third of all scored protocols.
TEST_PROTOCOLS = {"amqp", "ams", "bittorrent", "dhcpfo", "dhcpv6", "fix", "hislip", "isakmp", "megaco", "mojito"}
TEST_PROTOCOLS |= {"mysql", "omron", "rtcp", "rx", "skinny", "smb2", "syslog", "uftp"}

# A message is a TCP or UDP payload. Close relatives of the core protocols are absent.
ADDITIONAL_PROTOCOLS = {
    "amqp": "amqp.method.method | amqp.type amqp.method.class",
    "ams": "ams.cmdid |",
    "bitcoin": "bitcoin.command | bitcoin.magic",
    "bittorrent": "bittorrent.msg.type | bittorrent.protocol.name",
    "bvlc": "bacapp.type | bvlc.type bvlc.function",
    "coap": "coap.code |",
    "dcerpc": "dcerpc.pkt_type | dcerpc.ver",
    "dhcpfo": "dhcpfo.type | dhcpfo.optioncode",
    "dhcpv6": "dhcpv6.msgtype | dhcpv6.option.type",
    "diameter": "diameter.cmd.code | diameter.avp.code",
    "enip": "enip.command |",
    "gnutella": "gnutella.header.payload |",
    "hart_ip": "hart_ip.message_id | hart_ip.version",
    "hislip": "hislip.messagetype | hislip.prologue",
    "iec60870_104": "iec60870_asdu.typeid |",
    "isakmp": "isakmp.exchangetype |",
    "kafka": "kafka.request_key kafka.api_key |",
    "kerberos": "kerberos.msg_type |",
    "ldap": "|",
    "mojito": "mojito.opcode |",
    "mqtt": "mqtt.msgtype |",
    "mysql": "mysql.command |",
    "nano": "nano.packet_type | nano.magic_number",
    "omron": "omron.command |",
    "opcua": "opcua.transport.type |",
    "openvpn": "openvpn.opcode |",
    "pgsql": "pgsql.type |",
    "radius": "radius.code |",
    "raknet": "raknet.offline.message.id |",
    "rpc": "rpc.msgtyp | rpc.program rpc.procedure",
    "rtcp": "rtcp.pt |",
    "rx": "rx.type |",
    "skinny": "skinny.messageId |",
    "smb2": "smb2.cmd | smb2.protocol_id",
    "snmp": "|",
    "synphasor": "synphasor.frtype |",
    "tds": "tds.type |",
    "tftp": "tftp.opcode |",
    "thrift": "thrift.method | thrift.mtype",
    "uftp": "uftp4.func uftp5.func | uftp.version",
    "wg": "wg.type |",
    "x11": "x11.opcode |",
    "fix": "|",
    "irc": "irc.request.command irc.response.command |",
    "megaco": "megaco.command | megaco.start_token",
    "mgcp": "mgcp.req.verb mgcp.rsp.rspcode | mgcp.version",
    "pop": "pop.request.command pop.response.indicator |",
    "rtsp": "rtsp.method rtsp.status |",
    "sip": "sip.Method sip.Status-Code |",
    "syslog": "|",
}

# These are never scored, only fitted on. Relatives of the test protocols are absent. A message is a payload.
AUXILIARY_PROTOCOLS = {
    "ajp13": "ajp13.code | ajp13.magic",
    "classicstun": "classicstun.type | classicstun.att.type",
    "db-lsp-disc": "",
    "dof": "",
    "drda": "drda.ddm.codepoint | drda.ddm.ddmid drda.param.codepoint",
    "dtls": "dtls.record.content_type | dtls.record.version dtls.handshake.type dtls.handshake.extension.type",
    "elasticsearch": "",
    "git": "",
    "lisp": "lisp.type |",
    "lnet": "",
    "mdns": "dns.flags | dns.qry.type dns.resp.type",
    "miop": "| miop.magic",
    "mndp": "| mndp.tlv.type",
    "nbdgm": "",
    "openwire": "openwire.command |",
    "rtmpt": "",
    "ses": "",
    "socks": "",
    "steam_ihs_discovery": "",
    "telnet": "",
    "tls": "tls.record.content_type | tls.record.version tls.handshake.type tls.handshake.extension.type",
    "xmpp": "",
}

# Like AUXILIARY_PROTOCOLS, but a message is the protocol's own layer: within a payload, or above Ethernet or IP.
AUXILIARY_LAYERS = {
    "arp": "arp.opcode | arp.proto.type",
    "browser": "browser.command |",
    "cdp": "| cdp.tlv.type",
    "cip": "cip.service |",
    "eapol": "eapol.type |",
    "icmp": "icmp.type |",
    "icmpv6": "icmpv6.type |",
    "igmp": "igmp.type |",
    "lldp": "",
    "mount": "",
    "nfs": "",
    "ntlmssp": "ntlmssp.messagetype | ntlmssp.identifier ntlmssp.challenge.target_info.item.type",
    "pn_dcp": "",
    "pppoed": "pppoe.code | pppoed.tag",
    "sdp": "",
    "smb_netlogon": "smb_netlogon.command |",
    "stp": "",
}
