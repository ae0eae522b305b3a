"""Simulated SSH: valid banners and key exchange messages, then random bytes of realistic sizes."""

from typing import Self

from pcaps.protocols.tls import prefix_length
from pcaps.wire.tcp import CLIENT, SERVER, TcpConnection

SERVERS = ("OpenSSH_9.2p1 Debian-2+deb12u3", "OpenSSH_8.9p1 Ubuntu-3ubuntu0.6", "OpenSSH_7.4", "dropbear_2020.81")
CLIENTS = (*SERVERS[:3], "PuTTY_Release_0.80", "libssh2_1.10.0", "libssh_0.9.6", "paramiko_3.4.0", "Go", "JSCH-0.1.54")
EXCHANGES = ["curve25519-sha256", "ecdh-sha2-nistp256", "ecdh-sha2-nistp384", "diffie-hellman-group-exchange-sha256"]
EXCHANGES += ["diffie-hellman-group16-sha512", "diffie-hellman-group14-sha256", "diffie-hellman-group14-sha1"]
KEYS = [
    "ssh-ed25519",
    "rsa-sha2-512",
    "rsa-sha2-256",
    "ecdsa-sha2-nistp256",
    "ssh-rsa",
    "ssh-ed25519-cert-v01@openssh.com",
]
CIPHERS = ["chacha20-poly1305@openssh.com", "aes128-ctr", "aes192-ctr", "aes256-ctr", "aes256-gcm@openssh.com"]
MACS = ["hmac-sha2-256", "umac-64-etm@openssh.com", "umac-128-etm@openssh.com", "hmac-sha2-256-etm@openssh.com"]
MACS += ["hmac-sha2-512-etm@openssh.com", "hmac-sha2-512", "hmac-sha1"]


def encode_packet(payload: bytes) -> bytes:
    padding = 4 + -(len(payload) + 9) % 8
    return prefix_length(4, bytes([padding]) + payload + bytes(padding))


class SshConnection(TcpConnection):
    overhead = 0

    def open(self) -> Self:
        super().open()
        rng = self.rng
        client, server = (host.v4[3] + host.mac[3] for host in self.hosts)
        banners = [(CLIENT, CLIENTS[client % len(CLIENTS)]), (SERVER, SERVERS[server % len(SERVERS)])]
        for endpoint, banner in banners if client % 4 else reversed(banners):
            self.send(endpoint, f"SSH-2.0-{banner}\r\n".encode())
            self.wait(rng.log_uniform(0.0005, 0.02))
        self.exchange_messages(self._build_kexinit(3 + client % 6), self._build_kexinit(4 + server % 5))
        key, signature = (
            prefix_length(4, prefix_length(4, b"ssh-ed25519") + prefix_length(4, rng.random_bytes(size)))
            for size in (32, 64)
        )
        response = encode_packet(b"\x1f" + key + prefix_length(4, rng.random_bytes(32)) + signature) + encode_packet(
            b"\x15"
        )
        self.exchange_messages(
            encode_packet(b"\x1e" + prefix_length(4, rng.random_bytes(32))), response, rng.log_uniform(0.002, 0.03)
        )
        self.send_request(encode_packet(b"\x15"))
        self.overhead = (28, 28, 36, 48)[client % 4]
        self.exchange_messages(bytes(12), bytes(12))
        if client % 3:  # a "none" request lists the authentication methods
            self.exchange_messages(bytes(36), bytes(20))
        return self

    def try_password(self, delay: float) -> None:
        self.exchange_messages(bytes(self.rng.choose_one(48, 56, 56, 120)), bytes(20), delay)

    def log_in(self) -> Self:
        rng = self.rng
        self.exchange_messages(bytes(rng.choose_one(56, 120, 470, 880)), b"\0", rng.log_uniform(0.005, 0.1))
        self.exchange_messages(bytes(84), bytes(rng.randint(400, 800)), rng.log_uniform(0.02, 0.4))
        self.send_response(bytes(12))
        self.exchange_messages(bytes(rng.log_uniform_int(60, 500)), bytes(72))
        return self

    def send(self, endpoint: int, data: bytes) -> None:
        if self.overhead:
            data = self.rng.random_bytes(-(-len(data) // 8) * 8 + self.overhead * (1 + len(data) // 32768))
        super().send(endpoint, data)

    def _build_kexinit(self, algorithm_count: int) -> bytes:
        lists = (EXCHANGES, KEYS, CIPHERS, CIPHERS, MACS, MACS, ["none"], ["none"], [""], [""])
        offers = b"".join(prefix_length(4, ",".join(names[:algorithm_count]).encode()) for names in lists)
        return encode_packet(b"\x14" + self.rng.random_bytes(16) + offers + bytes(5))
