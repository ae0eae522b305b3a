"""Generated application traffic with planted secrets and hostile names, and a plugin that reports each connection."""

import struct
from base64 import b64encode
from ipaddress import ip_address

from tests.analyzers import dialogues
from tests.analyzers.dialogues import DIALOGUES, Dialogue, add_length, alternate_senders, build_client_hello
from tests.analyzers.windows import traffic as windows

SECRET = dialogues.SECRET
SECRET_FORMS = SECRET, windows.SECRET, b64encode(b"alice:" + SECRET), SECRET.hex().encode()
HOSTILE = b'a\t\x1b[2J\x00\xff\xc3(\xe2\x80\xae\xe2\x80\xa8"\\,<script>x</script>'
EXECUTABLE = b"MZ" + bytes(600)
CONFIG = "[logs]\neve_application = true\napplication = true\n"
PLUGIN = """
from sensord.hooks import Plugin

class Everything(Plugin):
    def connection_state_remove(self, c):
        self.notice("Seen", "a connection", conn=c, identifier=c.uid)
"""


def build_http(target, host=b"shop.example.org", headers=b"", body=b"", reply_headers=b"", reply_body=b""):
    request = b"POST %b HTTP/1.1\r\nHost: %b\r\n%bContent-Length: %d\r\n\r\n" % (target, host, headers, len(body))
    reply = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n" % (reply_headers, len(reply_body))
    return Dialogue(alternate_senders(request + body, reply + reply_body), port=80)


def build_tls(server_name):
    hello = b"\x16\x03\x01" + add_length(build_client_hello(server_name), 2)
    return Dialogue([(True, hello), DIALOGUES["tls"].messages[1]], port=443)


def build_dns(labels, answer="198.51.100.7", port=53):
    question = b"".join(add_length(label, 1) for label in labels) + b"\0\0\1\0\1"
    address = ip_address(answer).packed
    record = b"\xc0\x0c" + struct.pack("!HHI", 1 if len(address) == 4 else 28, 1, 60) + add_length(address, 2)
    query, response = b"\0\1\1\0\0\1" + bytes(6) + question, b"\0\1\x81\x80\0\1\0\1" + bytes(4) + question + record
    return Dialogue(alternate_senders(query, response), 17, port)


def build_lease(host_name, address="10.0.0.1"):
    request = dialogues.build_dhcp_message(3, options=[(12, host_name)])
    return Dialogue(alternate_senders(request, dialogues.build_dhcp_message(5, assigned=address)), 17, 67)


def join_dialogues(items, server="10.0.0.2"):
    """Return the packets of the dialogues `items`, one each second, from 10.0.0.1 to `server`."""
    addresses = {"10.0.0.1": "10.0.0.1", "10.0.0.2": server}
    return [
        packet._replace(time=packet.time + index, src=addresses[packet.src], dst=addresses[packet.dst])
        for index, dialogue in enumerate(items)
        for packet in dialogues.build_packets(dialogue, client_port=40000 + index)
    ]


def build_secret_packets():
    headers = b"Cookie: id=%b\r\nX-Api-Key: %b\r\nAuthorization: Bearer %b\r\n" % (SECRET, SECRET, SECRET)
    headers += b"Referer: http://alice:%b@shop.example.org/?token=%b\r\n" % (SECRET, SECRET)
    http = [
        build_http(b"/login?user=alice&password=%b&api_key=%b" % (SECRET, SECRET), headers=headers),
        build_http(b"/form", headers=b"Authorization: Basic %b\r\n" % SECRET_FORMS[2], body=b"password=" + SECRET),
        build_http(b"/cart;jsessionid=" + SECRET, reply_headers=b"Set-Cookie: id=%b\r\n" % SECRET, reply_body=SECRET),
        build_http(b"http://alice:%b@shop.example.org/" % SECRET),
    ]
    builders = (
        windows.build_http_dialogue,
        windows.build_kerberos_dialogue,
        windows.build_rpc_dialogue,
        windows.build_smb2_dialogue,
    )
    return join_dialogues([*http, *DIALOGUES.values(), *(Dialogue(build()) for build in builders)])


def build_hostile_packets():
    headers = b"User-Agent: %b\r\nReferer: -\r\nOrigin: (empty)\r\n" % HOSTILE
    disposition = b"Content-Disposition: attachment; filename=a,b\r\n"
    return join_dialogues(
        [
            build_lease(HOSTILE),
            build_dns([HOSTILE, b"test"]),
            build_http(b"/%0a%0d%09%1b<script>x</script>", b"#" + HOSTILE, headers, b"", disposition, EXECUTABLE),
            build_tls(HOSTILE),
        ]
    )
