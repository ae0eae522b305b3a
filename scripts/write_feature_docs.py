"""Print the table of features: python -m scripts.write_feature_docs > docs/features.md"""

from sensord.schema import features
from sensord.schema.cic_features import CIC

INTRODUCTION = """# Features

A model names the features that it needs, and a feature's meaning never changes. The bundled flow model uses those in
bold. `scripts/write_feature_docs.py` generates this page.
"""
GROUPS = (
    ("CIC", "Of a row of CICFlowMeter's table. Lengths are of transport payload.", CIC),
    (
        "Behaviour",
        "Of the whole connection so far. The *initiator* is its originator or, if only one side has sent, that side; "
        "the other is the *responder*.",
        features.BEHAVIOUR,
    ),
    (
        "Context",
        "Exponentially decaying counts of the connections that share the initiator, the responder, the port, "
        "or several. A feature that needs more connections than there were is -1.",
        features.CONTEXT,
    ),
    (
        "Payload",
        "Of each side's first 32 segments. *Requests* come from the originator. A feature that does not apply is -1.",
        features.PAYLOAD,
    ),
    ("Profile", "The fit to a [learned protocol](protocols.md). All are 0 until one is learned.", features.PROFILE),
)


def page() -> str:
    lines = [INTRODUCTION]
    for title, about, group in GROUPS:
        spelled = bool(group[0].column_aliases)
        lines += [f"## {title}\n\n{about}\n", "| Name | Unit | Meaning |" + " Column |" * spelled]
        lines.append("|---" * (3 + spelled) + "|")
        for feature in group:
            name = f"**`{feature.name}`**" if feature.in_detector else f"`{feature.name}`"
            lines.append(
                "| " + " | ".join((name, feature.unit, feature.description, *feature.column_aliases[:1])) + " |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
