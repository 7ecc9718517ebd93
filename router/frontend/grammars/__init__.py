"""Builds llguidance grammars from clients' JSON schemas, regular expressions and grammars.

`builder.py` is the entry point. `enforcing.py` and `rewrites.py` reduce a schema to what llguidance
can enforce, and `answers.py` validates finished answers against the rest.
"""
