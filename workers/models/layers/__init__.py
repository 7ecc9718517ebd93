"""The parts that decoders are made of. Each loads its weights and makes its launches."""
