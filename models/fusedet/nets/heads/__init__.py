"""From fused maps to losses and boxes."""
