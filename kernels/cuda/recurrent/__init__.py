"""The recurrent layers: a convolution, and a scan by tokens or by chunks."""
