"""Web attacks: a model of the request's text, and the behaviour of sessions. See docs/web-attacks.md."""
