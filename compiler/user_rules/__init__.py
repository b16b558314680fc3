"""Identities that users state as two graphs: how they are checked, matched, applied and shown."""
