"""From draws to answers: sampling and beam search, with their stops, text and grammars."""
