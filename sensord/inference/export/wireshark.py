"""Generate a Wireshark dissector: the profile as a Lua table with its stored keys, and a fixed interpreter."""

from importlib.resources import files

import msgspec

from sensord.inference.profile import Profile

_HEX_KEYS = "key", "keyword", "line_end"
_EXPORTED_KEYS = "name", "transport", "ports", "encoding", "framing", "line_end", "separators", "types"


def generate_dissector(profile: Profile) -> str:
    document = msgspec.to_builtins(profile)
    table = _format_lua_value({name: document[name] for name in _EXPORTED_KEYS})
    program = files(__package__).joinpath("dissector.lua").read_text()
    return f"-- A Wireshark dissector for {profile.name}, written by sensord.\n\nlocal profile = {table}\n\n{program}"


def _format_lua_value(value: object, depth: int = 1) -> str:
    match value:
        case dict():
            items = {name: bytes.fromhex(item) if name in _HEX_KEYS else item for name, item in value.items()}
            return (
                "{" + ", ".join(f'["{name}"] = {_format_lua_value(item, depth)}' for name, item in items.items()) + "}"
            )
        case [dict(), *_]:
            return "{" + "".join(f"\n{'  ' * depth}{_format_lua_value(item, depth + 1)}," for item in value) + "}"
        case list():
            return "{" + ", ".join(map(_format_lua_value, value)) + "}"
        case str():
            return _format_lua_value(value.encode())
        case bytes():
            return '"' + "".join(chr(b) if bytes([b]).isalnum() or b == ord("_") else f"\\{b:03}" for b in value) + '"'
        case None:
            return "nil"
    return str(value).lower()
