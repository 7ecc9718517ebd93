"""Turns sampled tokens into answers: parallel sampling, beam search, stops and grammars."""
