"""Tool calls and reasoning: how each model family writes them, parsed and constrained.

`formats.py` describes each family's markup once, with one of the `syntaxes/`. `dialect.py` binds a
format to a model's tokenizer. From that description, `parsing.py` turns an answer into events and
`constraints.py` builds its grammar.
"""
