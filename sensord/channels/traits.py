"""The boolean traits and integer measures of a connection. A channel counts the connections that have each trait."""

# fmt: off
TRAIT_NAMES = (
    "http", "post", "post_without_referrer", "referrer", "no_user_agent", "browser_agent", "short_browser_agent",
    "address_as_host", "script_path", "root_path", "query", "executable", "disguised_executable", "archive_or_script",
    "error_status", "proxied", "binary_request", "binary_response",
    "headers", "no_accept", "no_accept_encoding", "browser_without_language", "http_1_0", "cookie", "no_cache",
    "cacheable", "mislabelled_response", "uncommon_header",
    "tls", "no_server_name", "incomplete_handshake", "hello", "no_alpn",
    "certificate", "single_certificate", "name_mismatch", "subject", "self_signed", "expired",
    "ftp_upload", "mail_sent", "mail_login", "failed_lookup",
    "shell_output", "raw_executable", "mining_login", "text_payload", "length_prefix",
    "failed", "midstream", "server_first", "reset", "unknown_service", "web_service", "tls_service", "ssh_service",
    "mail_service", "ftp_service", "irc_service", "other_service", "dns_visible", "unresolved", "name_confirmed",
)
(
    HTTP, POST, POST_WITHOUT_REFERRER, REFERRER, NO_USER_AGENT, BROWSER_AGENT, SHORT_BROWSER_AGENT,
    ADDRESS_AS_HOST, SCRIPT_PATH, ROOT_PATH, QUERY, EXECUTABLE, DISGUISED_EXECUTABLE, ARCHIVE_OR_SCRIPT,
    ERROR_STATUS, PROXIED, BINARY_REQUEST, BINARY_RESPONSE,
    HEADERS, NO_ACCEPT, NO_ACCEPT_ENCODING, BROWSER_WITHOUT_LANGUAGE, HTTP_1_0, COOKIE, NO_CACHE,
    CACHEABLE, MISLABELLED_RESPONSE, UNCOMMON_HEADER,
    TLS, NO_SERVER_NAME, INCOMPLETE_HANDSHAKE, HELLO, NO_ALPN,
    CERTIFICATE, SINGLE_CERTIFICATE, NAME_MISMATCH, SUBJECT, SELF_SIGNED, EXPIRED,
    FTP_UPLOAD, MAIL_SENT, MAIL_LOGIN, FAILED_LOOKUP,
    SHELL_OUTPUT, RAW_EXECUTABLE, MINING_LOGIN, TEXT_PAYLOAD, LENGTH_PREFIX,
    FAILED, MIDSTREAM, SERVER_FIRST, RESET, UNKNOWN_SERVICE, WEB_SERVICE, TLS_SERVICE, SSH_SERVICE,
    MAIL_SERVICE, FTP_SERVICE, IRC_SERVICE, OTHER_SERVICE, DNS_VISIBLE, UNRESOLVED, NAME_CONFIRMED,
) = (1 << bit for bit in range(len(TRAIT_NAMES)))
# fmt: on
TRAIT_COUNT = len(TRAIT_NAMES)

# A channel keeps the maximum of each measure; -1 is missing.
MEASURE_NAMES = "uri_length", "path_depth", "path_transitions", "header_count", "validity_days", "subject_fields"
URI_LENGTH, PATH_DEPTH, PATH_TRANSITIONS, HEADER_COUNT, VALIDITY_DAYS, SUBJECT_FIELDS = range(len(MEASURE_NAMES))
MEASURE_COUNT = len(MEASURE_NAMES)

NAME_SERVICE, IGNORED_SERVICE = -1, 0  # in place of a service's trait: neither forms a channel
_SERVICE_TRAITS = {
    "dns": NAME_SERVICE,
    **dict.fromkeys(("ntp", "dhcp", "dhcpv6", "ssdp", "netbios_dgm"), IGNORED_SERVICE),
    **dict.fromkeys(("http", "http2"), WEB_SERVICE),
    **dict.fromkeys(("ssl", "quic"), TLS_SERVICE),
    **dict.fromkeys(("smtp", "pop3", "imap"), MAIL_SERVICE),
    "ssh": SSH_SERVICE,
    "ftp": FTP_SERVICE,
    "irc": IRC_SERVICE,
}


def get_service_trait(name: str) -> int:
    """Return the trait of the identified service that Zeek calls `name`."""
    return _SERVICE_TRAITS.get(name, OTHER_SERVICE)
