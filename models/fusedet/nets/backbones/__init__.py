"""The sensors' streams, and the encoder that fuses them."""
